"""The native CPU form: machine code for the tile program, which XLA calls as a custom call."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ...tracing.ir.program import Program
from ...tracing.jaxprs.dtypes import width_for
from ..backend import Target
from ..processor import Processor
from ..report import NATIVE, Launch, Unsupported, aliases
from . import formats, loader
from .generate import LlvmModule, generate


class Native:
    name = NATIVE

    def unavailable(self, target: Target) -> str | None:
        if target.is_exported:
            return "an exported kernel must load with JAX alone"
        if target.is_sharded:
            return "only plain XLA is partitioned automatically; use jax.shard_map"
        return target.processor.refusal

    def launch(self, program: Program, target: Target) -> Launch:
        if not program.outputs or not program.body:
            raise Unsupported("the kernel computes nothing")
        source = generate(program, target.processor)
        kernel = _NativeKernel(program, source, target.processor)

        def run(*arrays: Any) -> tuple[Any, ...]:
            with width_for(*(buffer.dtype for buffer in (*program.parameters, *program.outputs))):
                *results, _ = _native_p.bind(*map(_unpacked, arrays), kernel=kernel)
                pairs = zip(results, program.outputs, strict=True)
                return tuple(_packed(result, buffer.dtype) for result, buffer in pairs)

        scratch = f"{source.common_bytes:,} bytes"
        if source.threads > 1:
            scratch += f", and {source.private_bytes:,} for each of up to {source.threads} threads"
        facts = (("vectors", f"{target.processor.lanes} fp32 lanes"), ("scratch", scratch))
        reason = "tiles are computed as written"
        launch = Launch(self.name, run, (), (), reason, (), "scratch", (), source.notes, facts)
        if any(formats.is_nibble(b.dtype) for b in (*program.parameters, *program.outputs)):
            return launch
        return launch._replace(run_on_memory=lambda addresses: kernel.code.run(addresses))


def _unpacked(array: Any) -> Any:
    """XLA packs 4-bit values two to a byte, and native code does not."""
    if not formats.is_nibble(array.dtype):
        return array
    bits = array if array.dtype == jnp.int4 else lax.bitcast_convert_type(array, jnp.uint4)
    return bits.astype(np.int8)


def _packed(array: Any, dtype: np.dtype) -> Any:
    if not formats.is_nibble(dtype):
        return array
    return lax.bitcast_convert_type(array.astype(jnp.int4), dtype)


class _NativeKernel:
    def __init__(self, program: Program, source: LlvmModule, processor: Processor) -> None:
        self.name, self.aliases = program.name, aliases(program)
        self._source, self._processor = source, processor
        types = [
            (b.shape, np.int8 if formats.is_nibble(b.dtype) else b.dtype) for b in program.outputs
        ]
        scratch = ((max(source.scratch_bytes, 1),), np.uint8)
        self.results = [jax.core.ShapedArray(*kind) for kind in (*types, scratch)]

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def jitted(self) -> Any:
        return jax.jit(functools.partial(_native_p.bind, kernel=self))

    @functools.cached_property
    def code(self) -> loader.MachineCode:
        return loader.process().load(self._source, self._processor)


def _lower(ctx: Any, *operands: Any, kernel: _NativeKernel) -> Any:
    ctx.module_context.add_keepalive(kernel.code)
    lower = jax.ffi.ffi_lowering(loader.TARGET, operand_output_aliases=kernel.aliases)
    return lower(ctx, *operands, key=np.int64(kernel.code.key))


def _run(*arrays: Any, kernel: _NativeKernel) -> Any:
    with jax.disable_jit(False):
        return kernel.jitted(*arrays)


_native_p = Primitive("pypto_native")
_native_p.multiple_results = True
_native_p.def_abstract_eval(lambda *_, kernel: kernel.results)
_native_p.def_impl(_run)
mlir.register_lowering(_native_p, _lower, "cpu")
