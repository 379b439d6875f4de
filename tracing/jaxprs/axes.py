"""Dimension unification: which axes of a jaxpr's arrays are one, and the jaxpr at other sizes.

Along a free axis a function is pointwise: a slice of its results depends only on the same slice of
its arguments. So a whole-array expression can be cut into blocks along it, and the body of a tile
loop can be widened over the whole array:

    x - x.max(1, keepdims=True)    has a free axis 0, so it can be resized from [8, 64] to [999, 64]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from .axis_rules import Groups, groups_of
from .compat import callee, interpret, rebind, without_mesh
from .dtypes import dtypes_of, is_float, width_for

Labels = tuple[int, ...]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Axes:
    """A label for each dim of each array. Equal labels are the same axis.

    Dims of length 1 that meet in an element-wise operation are one axis; one that is
    broadcast against a longer dim is not free.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    free: frozenset[int]
    sizes: Mapping[int, int]
    variables: Mapping[Any, Labels] = field(repr=False)  # Those of the outermost jaxpr.


class _Classes:
    """Union-find over dims."""

    def __init__(self) -> None:
        self.parent: list[int] = []
        self.sizes: list[int] = []
        self.fixed: set[int] = set()

    def fresh(self, aval: Any, is_constant: bool = False) -> Labels:
        shape = getattr(aval, "shape", ())
        labels = tuple(range(len(self.parent), len(self.parent) + len(shape)))
        self.parent += labels
        self.sizes += shape
        if is_constant:
            self.fixed.update(label for label in labels if self.sizes[label] != 1)
        return labels

    def find(self, label: int) -> int:
        while self.parent[label] != label:
            self.parent[label] = self.parent[self.parent[label]]
            label = self.parent[label]
        return label

    def join(self, labels: Sequence[int]) -> None:
        roots = [self.find(label) for label in labels]
        for root in roots:
            self.parent[root] = min(roots)


@functools.lru_cache(maxsize=4096)
def axes_of(jaxpr: ClosedJaxpr) -> Axes:
    classes, inner = _Classes(), jaxpr.jaxpr
    found = {var: classes.fresh(var.aval) for var in inner.invars}
    found |= {var: classes.fresh(var.aval, is_constant=True) for var in inner.constvars}

    def labels_of(atom: Any) -> Labels:
        return classes.fresh(atom.aval, True) if isinstance(atom, Literal) else found[atom]

    for eqn in inner.eqns:
        found |= {var: classes.fresh(var.aval) for var in eqn.outvars}
        arrays = [labels_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
        loose = {(k, dim) for k, labels in enumerate(arrays) for dim in range(len(labels))}
        for group, is_free in _links(eqn):
            classes.join([arrays[k][dim] for k, dim in group])
            loose -= {(k % len(arrays), dim) for k, dim in group if is_free}
        classes.fixed.update(arrays[k][dim] for k, dim in loose)

    outputs = [tuple(map(classes.find, labels_of(atom))) for atom in inner.outvars]
    variables = {var: tuple(map(classes.find, labels)) for var, labels in found.items()}
    fixed = set(map(classes.find, classes.fixed))
    # An array with one axis twice, such as x + x.T, mixes different places along it.
    fixed.update(a for labels in variables.values() for a in labels if labels.count(a) > 1)
    sizes = {a: classes.sizes[a] for labels in (*variables.values(), *outputs) for a in labels}
    inputs = tuple(variables[var] for var in inner.invars)
    return Axes(inputs, tuple(outputs), frozenset(sizes.keys() - fixed), sizes, variables)


def _links(eqn: JaxprEqn) -> list[tuple[list[tuple[int, int]], bool]]:
    """The equation's groups of dims, each with whether it leaves that axis free."""
    inner = callee(eqn)
    if inner is None:
        groups: Groups = groups_of(eqn)
        return [(group, True) for group in groups]
    axes = axes_of(inner)
    by_label: dict[int, list[tuple[int, int]]] = {}
    for k, labels in enumerate((*axes.inputs, *axes.outputs)):
        for dim, label in enumerate(labels):
            by_label.setdefault(label, []).append((k, dim))
    return [(group, label in axes.free) for label, group in by_label.items()]


def resize(jaxpr: ClosedJaxpr, sizes: Mapping[int, int]) -> ClosedJaxpr:
    """The same function with free axes at other sizes; the same object for the same request."""
    axes = axes_of(jaxpr)
    changed = {label: int(size) for label, size in sizes.items() if axes.sizes[label] != size}
    if not changed.keys() <= axes.free:
        raise ValueError(f"Axes {sorted(changed.keys() - axes.free)} are not free.")
    return _resize(jaxpr, frozenset(changed.items())) if changed else jaxpr


def resize_to(jaxpr: ClosedJaxpr, shapes: Sequence[Shape]) -> ClosedJaxpr:
    """`resize`, given the new shapes of the inputs and then the outputs."""
    axes = axes_of(jaxpr)
    arrays = zip((*axes.inputs, *axes.outputs), shapes, strict=True)
    return resize(jaxpr, {a: n for ls, shape in arrays for a, n in zip(ls, shape, strict=True)})


@functools.lru_cache(maxsize=4096)
def _resize(jaxpr: ClosedJaxpr, changed: frozenset[tuple[int, int]]) -> ClosedJaxpr:
    axes, inner = axes_of(jaxpr), jaxpr.jaxpr
    sizes = {**axes.sizes, **dict(changed)}

    def shape_of(labels: Labels) -> Shape:
        return tuple(sizes[label] for label in labels)

    def fitted(atom: Any, array: Array) -> Array:
        is_literal = isinstance(atom, Literal)
        return array if is_literal else _broadcast(array, shape_of(axes.variables[atom]))

    def apply(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        shapes = [shape_of(axes.variables[var]) for var in eqn.outvars]
        return list(
            map(_broadcast, _apply(eqn, list(map(fitted, eqn.invars, args)), shapes), shapes)
        )

    def run(*args: Array) -> list[Any]:
        results = interpret(jaxpr, args, apply, calls=())
        return list(map(_broadcast, results, map(shape_of, axes.outputs)))

    specs = [
        jax.ShapeDtypeStruct(shape_of(labels), aval.dtype, weak_type=aval.weak_type)
        for labels, aval in zip(axes.inputs, jaxpr.in_avals, strict=True)
    ]
    with width_for(*dtypes_of(inner)), without_mesh():
        return jax.make_jaxpr(run)(*specs)


def _broadcast(array: Array, shape: Shape) -> Array:
    return array if jnp.shape(array) == shape else jnp.broadcast_to(array, shape)


def _apply(eqn: JaxprEqn, args: list[Any], shapes: list[Shape]) -> list[Any]:
    """The equation on resized arguments. A result may keep a new axis at length 1."""
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    old, new = [atom.aval.shape for atom in atoms], [*map(jnp.shape, args), *shapes]
    if old == new:
        return rebind(eqn, args)
    inner = callee(eqn)
    if inner is not None:
        function = jaxpr_as_fun(resize_to(inner, new))
        if eqn.primitive.name == "custom_jvp_call":
            function = _with_derivative_of(eqn, function, new)
        return function(*args)

    def following(parameter: str) -> list[int]:
        """A parameter with one entry for each dim, which is its length if it is free."""
        entries = zip(eqn.params[parameter], old[0], new[0], strict=True)
        return [entry + after - before for entry, before, after in entries]

    match eqn.primitive.name:
        case "broadcast_in_dim" | "iota":
            return rebind(eqn, args, shape=shapes[0])
        case "slice":
            return rebind(eqn, args, limit_indices=tuple(following("limit_indices")))
        case "dynamic_slice":
            return rebind(eqn, args, slice_sizes=shapes[0])
        case "gather":
            batching = eqn.params["dimension_numbers"].operand_batching_dims
            lengths = [1 if k in batching else n for k, n in enumerate(following("slice_sizes"))]
            return rebind(eqn, args, slice_sizes=tuple(lengths))
        case "reshape":
            added = {group[0][1] for group in groups_of(eqn) if len(group) == 1}
            lengths = [1 if dim in added else size for dim, size in enumerate(shapes[0])]
            return rebind(eqn, args, new_sizes=tuple(lengths))
    return rebind(eqn, args)


def _with_derivative_of(
    eqn: JaxprEqn, function: Callable[..., Any], shapes: list[Shape]
) -> Callable[..., Any]:
    """`function`, differentiated by the equation's own rule at the new shapes."""
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    count = len(eqn.invars)
    argnums = [k for k in range(count) if is_float(avals[k].dtype)]

    def original(primals: list[Any], tangents: list[Any]) -> Any:
        def of_floats(*floats: Array) -> list[Any]:
            given = dict(zip(argnums, floats, strict=True))
            return rebind(eqn, [given.get(k, x) for k, x in enumerate(primals)])

        return jax.jvp(of_floats, [primals[k] for k in argnums], tangents)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals[:count]]
        with width_for(*(aval.dtype for aval in avals)):
            traced = jax.make_jaxpr(original)(specs, [specs[k] for k in argnums])
            wanted = [*shapes[:count], *(shapes[k] for k in argnums), *shapes[count:] * 2]
            both = jaxpr_as_fun(resize_to(traced, wanted))(
                *primals, *(tangents[k] for k in argnums)
            )
        return both[: len(eqn.outvars)], both[len(eqn.outvars) :]

    differentiable = jax.custom_jvp(lambda *args: function(*args))
    differentiable.defjvp(rule)
    return differentiable
