"""A script for several cards runs as several processes here, which talk through gloo."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d

from ._placement import is_npu


def _over_gloo(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if "hccl" in str(arguments.get("backend") or "hccl").lower():
            arguments |= {"backend": "gloo", "pg_options": None}
        if is_npu(arguments.get("device_id")):
            del arguments["device_id"]
        return function(**arguments)

    return call


def accept_hccl() -> None:
    for name in ("init_process_group", "new_group"):
        function = _over_gloo(getattr(distributed_c10d, name))
        for module in (torch.distributed, distributed_c10d):
            setattr(module, name, function)
    torch.distributed.is_hccl_available = lambda: True
