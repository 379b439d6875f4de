"""JAX's less stable corners, in one place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized as backends_are_initialized
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

# Before 0.12, XLA divides by multiplying, and widens a whole bf16 array to update part of it.
HAS_OLD_XLA = jax.__version_info__ < (0, 12)
# From 0.11.1, XLA fuses nothing across a barrier on CPU, as on accelerators.
FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 11, 1)
# The least compute capability. Earlier, each kernel began with an instruction that needs Hopper.
OLDEST_MOSAIC_GPU = (8, 0) if jax.__version_info__ >= (0, 12, 1) else (9, 0)
# Primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
# Custom calls with no stable format, which `jax.export` refuses unless told not to.
UNSTABLE_CALLS = (
    "__gpu$xla.gpu.triton",
    "triton_kernel_call",
    "triton_kernel_call_ffi",
    "LayoutConstraint",
)


def _horner(x: Any, *coefficients: Any) -> Any:
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


def callee(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr whose results are this equation's, if it is a plain call."""
    if eqn.primitive.name == "polynomial":  # JAX 0.12 has one in the derivative of erf.
        avals: list[Any] = [atom.aval for atom in eqn.invars]
        return jax.make_jaxpr(_horner)(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))
    return eqn.params.get(_CALLS.get(eqn.primitive.name, ""))


def rebind(eqn: JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other arguments, with some parameters changed."""
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: ClosedJaxpr,
    args: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any] = lambda array, _dtype: array,
    calls: Collection[str] = (*_CALLS, "polynomial"),
) -> list[Any]:
    """Evaluate a jaxpr, its `calls` inlined, with one's own equations and constants."""
    inner: Any = jaxpr.jaxpr
    arrays = dict(zip(inner.invars, args, strict=True))
    for var, const in zip(inner.constvars, jaxpr.consts, strict=True):
        arrays[var] = constant(const, var.aval.dtype)

    def read(atom: Any) -> Any:
        aval = atom.aval
        return constant(atom.val, aval.dtype) if isinstance(atom, Literal) else arrays[atom]

    for eqn in inner.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name in calls and (called := callee(eqn)):
            results: Sequence[Any] = interpret(called, operands, apply, constant, calls)
        else:
            results = apply(eqn, operands)
        arrays.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, inner.outvars))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many are carried."""
    if "ft_in" in params:
        fixed, carried, _ = params["ft_in"].unpack()
        return len(fixed), len(carried)
    return params["num_consts"], params["num_carry"]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, nested ones too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def read_only_ref() -> Any:
    """The type of a ref that inline Mosaic GPU code only reads. JAX 0.10 cannot be told so."""
    from jax.experimental.pallas.mosaic_gpu import RefType

    options: Any = {"write": False} if hasattr(RefType, "write") else {}
    return RefType(**options)


def gpu_interpreter() -> Any:
    """Pallas's `interpret` option for Mosaic GPU, with races detected and NaN where unwritten."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


@dataclass(frozen=True, repr=False)
class DescribedGpu(jax.sharding.AbstractDevice):
    """Mosaic GPU looks for this attribute, and lowers for Hopper if a device has none."""

    compute_capability: str = "9.0"


def varying_axes(array: Any) -> frozenset[Any]:
    """The axes of an enclosing `jax.shard_map` along which an array differs."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def vary(array: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def has_mesh(arrays: Sequence[Any]) -> bool:
    """Whether these arrays, or those made here, carry a mesh in their types."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return not all(mesh.empty for mesh in meshes)


def without_mesh(keep_device: bool = False) -> contextlib.AbstractContextManager[Any]:
    """A context for tracing what will be reused under other meshes, or none."""
    mesh = jax.sharding.get_abstract_mesh()
    device = mesh.abstract_device if keep_device else None
    if mesh.empty and mesh.abstract_device == device:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def output_type(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """The type of a Pallas output. Inside `jax.shard_map` it must say how it varies."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())


def typed_like(avals: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """An array type that varies like the operands, and is sharded like the first of its shape."""
    alike = next((aval for aval in avals if aval.shape == shape), None)
    if alike is not None:
        return alike.update(dtype=dtype, weak_type=False)
    if not avals:
        return jax.core.ShapedArray(shape, dtype)
    whole = avals[0].sharding.update(spec=jax.P(*[None] * len(shape)))
    return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def is_partitioned(lowering: Any) -> bool:
    """Whether the compiler will spread the operation being lowered over several devices."""
    context = lowering.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return bool(
            set(context.mesh.axis_names) - {*context.manual_axes, *context.mesh.manual_axes}
        )
    return bool(context.num_devices > 1)


def only_for(platform: str, lowering: Any) -> Any:
    """JAX lowers each branch of `platform_dependent` for all the platforms of an export."""
    module = lowering.module_context
    if len(module.platforms) == 1:
        return lowering
    narrowed = module.replace(platforms=[platform], lowering_cache={})
    return lowering.replace(module_context=narrowed, platforms=None)


def is_for_export(lowering: Any) -> bool:
    return bool(lowering.module_context.lowering_parameters.for_export)
