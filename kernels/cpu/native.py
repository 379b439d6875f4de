"""Run a Program as machine code: under XLA as a custom call, or at once on host memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from ...tracing.analysis.tiling import is_overwritten
from ...tracing.ir.program import Program
from ...tracing.jaxprs.dtypes import width_for
from ..backend import Target
from ..processor import Processor
from ..report import NATIVE, Launch, Sizes, Unsupported, aliases
from . import formats, loader
from .generate import Pattern
from .host import HostCall, strides_of
from .module import NativeModule, Strides, pattern_of

_MAX_HOST_CALLS = 256
_NOTHING = np.uint8(0)


def unavailable(target: Target) -> str | None:
    if target.is_exported:
        return "an exported kernel must load with JAX alone"
    if target.is_sharded:
        return "only plain XLA is partitioned automatically; use jax.shard_map"
    return target.processor.refusal


class NativeProgram:
    """It serves all values of the Program's free sizes, and all strides of its arrays.

    A collapsed loop may see an array in a shape that its strides do not allow. `looped` gives the
    same Program with its loops, to try then.
    """

    def __init__(
        self, program: Program, processor: Processor, looped: Callable[[], Program] | None = None
    ) -> None:
        if not program.outputs or not program.body:
            raise Unsupported("the kernel computes nothing")
        self.program, self._processor, self._looped = program, processor, looped
        self._dense = NativeModule(program, processor)
        self._strided = functools.cache(self._module_for)
        self._host_call = functools.lru_cache(_MAX_HOST_CALLS)(self._bound_to)

    @property
    def launch(self) -> Launch:
        module, buffers = self._dense.source, (*self.program.parameters, *self.program.outputs)
        scratch = f"{module.common_bytes:,} bytes"
        if module.threads > 1:
            scratch += f", and {module.private_bytes:,} for each of up to {module.threads} threads"
        if module.workspaces:
            scratch += f", and {len(module.workspaces)} workspaces that grow with the sizes"
        facts: tuple[tuple[str, str], ...] = (
            ("vectors", f"{self._processor.lanes} fp32 lanes"),
            ("scratch", scratch),
        )
        if not self._dense.is_worth_optimising:
            facts += (("optimised", "lightly, since the code is long and each line runs seldom"),)
        reason = "tiles are computed as written"
        launch = Launch(NATIVE, self.run, (), (), reason, (), "scratch", (), module.notes, facts)
        has_nibbles = any(formats.is_nibble(buffer.dtype) for buffer in buffers)
        return launch if has_nibbles else launch._replace(on_host=self.on_host)

    @functools.cached_property
    def _unread(self) -> set[int]:
        """Parameters that are wholly overwritten. XLA need neither make nor copy those."""
        program = self.program
        return {k for k in aliases(program) if is_overwritten(program.body, program.parameters[k])}

    def run(self, *arrays: Any, sizes: Sizes = ()) -> tuple[Any, ...]:
        """The outputs, for JAX arrays or tracers."""
        program, (numbers, scratch_bytes, outputs) = self.program, self._dense.at(sizes)
        types = [(b.shape, np.int8 if formats.is_nibble(b.dtype) else b.dtype) for b in outputs]
        results = (*types, ((max(scratch_bytes, 1),), np.uint8))
        # As pairs of 32 bits, so that the user's x64 setting does not matter.
        extra = [np.array(numbers, np.int64).view(np.int32)] * bool(numbers)
        with width_for(*(buffer.dtype for buffer in (*program.parameters, *outputs))):
            operands = (
                _NOTHING if k in self._unread else _unpacked(x) for k, x in enumerate(arrays)
            )
            shared = tuple(pair for pair in aliases(program).items() if pair[0] not in self._unread)
            *given, _ = _native_p.bind(
                *operands, *extra, module=self._dense, results=results, aliases=shared
            )
            return tuple(_packed(x, b.dtype) for x, b in zip(given, outputs, strict=True))

    def on_host(self, arrays: Sequence[np.ndarray], keeps: bool, sizes: Sizes = ()) -> HostCall:
        """The call for arrays that lie as these do. With `keeps`, it changes none of them."""
        layouts = tuple((x.shape, None if x.flags.c_contiguous else x.strides) for x in arrays)
        return self._host_call(layouts, keeps, sizes)

    def _bound_to(self, layouts: Sequence[Any], keeps: bool, sizes: Sizes) -> HostCall:
        program, copies = self.program, {}
        if keeps or program.faults:
            copies = dict.fromkeys(
                aliases(program), "it must stay as it is until the run has ended"
            )
        sparse = {k: x for k, x in enumerate(layouts) if x[1] is not None and k not in copies}
        strides: Strides = strides_of(program, sparse)
        module = self._strided(pattern_of(strides, bool(program.sizes))) if strides else None
        strides = strides if module else ()
        copies |= dict.fromkeys(
            sparse.keys() - dict(strides), "native code cannot take its strides"
        )
        return HostCall(module or self._dense, sizes, strides, copies)

    def _module_for(self, pattern: Pattern) -> NativeModule | None:
        with contextlib.suppress(Unsupported):
            return NativeModule(self.program, self._processor, pattern)
        with contextlib.suppress(Unsupported):
            return NativeModule(self._looped(), self._processor, pattern) if self._looped else None
        return None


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


def _lower(ctx: Any, *operands: Any, module: NativeModule, aliases: Any, **_: Any) -> Any:
    code = module.machine_code
    ctx.module_context.add_keepalive(code)
    lower = jax.ffi.ffi_lowering(loader.TARGET, operand_output_aliases=dict(aliases))
    return lower(ctx, *operands, key=np.int64(code.key))


_native_p = Primitive("pypto_native")
_native_p.multiple_results = True
_native_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*r) for r in results])
_native_p.def_impl(functools.partial(xla.apply_primitive, _native_p))
mlir.register_lowering(_native_p, _lower, "cpu")
