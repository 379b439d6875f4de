"""The native CPU form: machine code for the tile program, which XLA calls as a custom call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ...tracing.ir.program import Buffer, Program
from ...tracing.jaxprs.dtypes import width_for
from ...tracing.passes.specialise import Specialiser
from ..backend import Target
from ..processor import Processor
from ..report import NATIVE, Launch, Unsupported, aliases
from . import formats, loader
from .generate import Pattern, generate
from .runtime import ALIGNMENT

# For each parameter that is not dense: its position, and its strides in elements.
Strides = tuple[tuple[int, tuple[int, ...]], ...]
MemoryRun = Callable[[Sequence[int]], bool]


def pattern_of(strides: Strides) -> Pattern:
    """Code is made for a last stride and for strides of 1. The others come with each call."""

    def known(steps: tuple[int, ...]) -> tuple[int | None, ...]:
        last = max((axis for axis, step in enumerate(steps) if step), default=0)
        return tuple(n if n in (0, 1) or axis == last else None for axis, n in enumerate(steps))

    return tuple((k, known(steps)) for k, steps in strides)


class Native:
    name = NATIVE

    def unavailable(self, target: Target) -> str | None:
        if target.is_exported:
            return "an exported kernel must load with JAX alone"
        if target.is_sharded:
            return "only plain XLA is partitioned automatically; use jax.shard_map"
        return target.processor.refusal

    def launch(self, program: Program, target: Target) -> Launch:
        return NativeCode(program, target.processor).launch()


class NativeCode:
    """A Program's machine code, for any values of its free sizes."""

    def __init__(self, program: Program, processor: Processor, pattern: Pattern = ()) -> None:
        if not program.outputs or not program.body:
            raise Unsupported("the kernel computes nothing")
        self.program, self._processor, self._pattern = program, processor, pattern
        self._module = generate(program, processor, pattern)

    @functools.cached_property
    def machine_code(self) -> loader.MachineCode:
        return loader.process().load(self._module, self._processor)

    def _numbers(self, sizes: Sequence[int]) -> tuple[list[int], int, Specialiser]:
        """The sizes and then the workspaces' offsets; all the scratch's bytes; and the shapes."""
        shapes = Specialiser(dict(zip(self.program.sizes, sizes, strict=True)))
        numbers, end = list(sizes), self._module.scratch_bytes
        for buffer in self._module.workspaces:
            numbers.append(end + -end % ALIGNMENT)
            end = numbers[-1] + shapes.buffer(buffer).nbytes
        return numbers, end, shapes

    def on_memory(self, sizes: Sequence[int] = (), strides: Strides = ()) -> MemoryRun | None:
        """What runs on the addresses of the parameters and the outputs, without XLA."""
        count = len(self.program.parameters)
        if any(formats.is_nibble(b.dtype) for b in self.program.parameters + self.program.outputs):
            return None
        numbers, scratch_bytes, _ = self._numbers(sizes)
        for (_, known), (_, steps) in zip(self._pattern, strides, strict=True):
            numbers += [step for step, fixed in zip(steps, known, strict=True) if fixed is None]
        if not numbers:
            return lambda addresses: self.machine_code.run(addresses, scratch_bytes)
        array = np.array(numbers, np.int64)

        def run(addresses: Sequence[int], _: object = array, at: int = array.ctypes.data) -> bool:
            given = [*addresses[:count], at, *addresses[count:]]
            return self.machine_code.run(given, scratch_bytes)

        return run

    def launch(self, sizes: Sequence[int] = ()) -> Launch:
        program, module = self.program, self._module
        numbers, scratch_bytes, shapes = self._numbers(sizes)
        kernel = _NativeKernel(self, list(map(shapes.buffer, program.outputs)), scratch_bytes)
        # As pairs of 32 bits, so that the user's x64 setting does not matter.
        extra = [np.array(numbers, np.int64).view(np.int32)] * bool(numbers)

        def run(*arrays: Any) -> tuple[Any, ...]:
            with width_for(*(buffer.dtype for buffer in (*program.parameters, *program.outputs))):
                *results, _ = _native_p.bind(*map(_unpacked, arrays), *extra, kernel=kernel)
                pairs = zip(results, program.outputs, strict=True)
                return tuple(_packed(result, buffer.dtype) for result, buffer in pairs)

        scratch = f"{scratch_bytes - module.threads * module.private_bytes:,} bytes"
        if module.threads > 1:
            scratch += f", and {module.private_bytes:,} for each of up to {module.threads} threads"
        facts = (("vectors", f"{self._processor.lanes} fp32 lanes"), ("scratch", scratch))
        reason = "tiles are computed as written"
        launch = Launch(NATIVE, run, (), (), reason, (), "scratch", (), module.notes, facts)
        return launch._replace(run_on_memory=self.on_memory(sizes))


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
    def __init__(self, code: NativeCode, outputs: Sequence[Buffer], scratch_bytes: int) -> None:
        self.code, self._outputs, self._scratch_bytes = code, outputs, scratch_bytes

    def __repr__(self) -> str:
        return self.code.program.name

    @functools.cached_property
    def results(self) -> list[Any]:
        types = [
            (b.shape, np.int8 if formats.is_nibble(b.dtype) else b.dtype) for b in self._outputs
        ]
        scratch = ((max(self._scratch_bytes, 1),), np.uint8)
        return [jax.core.ShapedArray(*kind) for kind in (*types, scratch)]

    @functools.cached_property
    def jitted(self) -> Any:
        return jax.jit(functools.partial(_native_p.bind, kernel=self))


def _lower(ctx: Any, *operands: Any, kernel: _NativeKernel) -> Any:
    code = kernel.code.machine_code
    ctx.module_context.add_keepalive(code)
    lower = jax.ffi.ffi_lowering(loader.TARGET, operand_output_aliases=aliases(kernel.code.program))
    return lower(ctx, *operands, key=np.int64(code.key))


def _run(*arrays: Any, kernel: _NativeKernel) -> Any:
    with jax.disable_jit(False):
        return kernel.jitted(*arrays)


_native_p = Primitive("pypto_native")
_native_p.multiple_results = True
_native_p.def_abstract_eval(lambda *_, kernel: kernel.results)
_native_p.def_impl(_run)
mlir.register_lowering(_native_p, _lower, "cpu")
