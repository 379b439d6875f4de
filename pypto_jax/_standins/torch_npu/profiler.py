"""`torch_npu.profiler`: torch's own, which sees the host's operators."""

from __future__ import annotations

import enum
import types
from typing import Any

import torch
from torch.profiler import ProfilerAction, schedule

from ._missing import missing_from

__all__ = ["ProfilerAction", "ProfilerActivity", "profile", "schedule", "tensorboard_trace_handler"]
__getattr__ = missing_from("torch_npu.profiler")

_CPU = torch.profiler.ProfilerActivity.CPU
ProfilerActivity = types.SimpleNamespace(CPU=_CPU, NPU=_CPU)

# Settings of the chip's counters, which programs pass and nothing reads.
_ExperimentalConfig = types.SimpleNamespace
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = enum.Enum("ExportType", "Text Db")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB L2Cache "
    "ResourceConflictRatio",
)


def profile(
    *, activities: object = None, experimental_config: object = None, **options: Any
) -> Any:
    return torch.profiler.profile(activities=[_CPU], **options)


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, **options: object
) -> Any:
    return torch.profiler.tensorboard_trace_handler(dir_name or ".", worker_name)
