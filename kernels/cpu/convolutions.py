"""Convolutions as products (im2col), with the patches never stored.

In a padded plane that is seen flat, each tap reads one contiguous run:

    y[i, j] += w[a, b] * x[i + a, j + b]    is    y[p] += w[a, b] * x[p + a * pitch + b]

The places `p` that wrap around a row's end are computed too, and dropped. For a stride `s`, each
of the `s` phases of an axis is a plane of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import dense_strides
from ..report import Unsupported
from .graph import Convert, Node
from .indices import Place, flattened
from .tiles import GraphBuilder, arithmetic_dtype

Multiply = Callable[[Node, Node, np.dtype, Index], Node]
_NONE = 0, 0, 0  # No padding.


class _Spatial(NamedTuple):
    side: int  # The result's length.
    taps: int
    gap: int
    stride: int

    @property
    def plane(self) -> int:
        return self.side + (self.taps - 1) * self.gap // self.stride


def convolution(
    graph: GraphBuilder,
    multiply: Multiply,
    shape: Any,
    x: Node,
    weight: Node,
    params: dict[str, Any],
) -> Node:
    if params["batch_group_count"] != 1:
        raise Unsupported("there is no native code for a convolution with batch groups")
    of_x, of_weight, of_result = params["dimension_numbers"]
    dtype, sides = np.dtype(params["preferred_element_type"] or x.dtype), of_result[2:]
    if all(isinstance(y, Convert) and y.operands[0].dtype == jnp.bfloat16 for y in (x, weight)):
        x, weight = x.operands[0], weight.operands[0]  # The CPU may multiply those as they are.
    x, weight = graph.transpose(x, of_x), graph.transpose(weight, of_weight)
    if not math.prod(shape) * x.shape[1]:
        return graph.broadcast(graph.constant(0, dtype), shape)
    geometry = [shape[k] for k in sides], weight.shape[2:], params["rhs_dilation"]
    axes = list(map(_Spatial, *geometry, params["window_strides"]))
    padding = []
    margins = zip(x.shape[2:], params["padding"], params["lhs_dilation"], strict=True)
    for axis, (size, (before, _), step) in zip(axes, margins, strict=True):
        spread = size + max(size - 1, 0) * (step - 1)
        padding.append((int(before), axis.plane * axis.stride - int(before) - spread, step - 1))
    groups, lanes = params["feature_group_count"], graph.processor.lanes
    is_depthwise = groups == x.shape[1] == weight.shape[0] >= lanes
    if is_depthwise and len(axes) > 1 and axes[-1].side < 2 * lanes:
        result = _across_channels(graph, x, weight, axes, padding, arithmetic_dtype(dtype))
    else:
        x = graph.pad(x, graph.constant(0, x.dtype), [_NONE, _NONE, *padding])
        result = _along_planes(graph, multiply, _phases(graph, x, axes), weight, axes, dtype)
    return graph.transpose(result, np.argsort(of_result).tolist())


def _phases(graph: GraphBuilder, x: Node, axes: Sequence[_Spatial]) -> Node:
    """`x` as `[batch, channel, *place % stride, place // stride]`, with each plane flat."""
    shape, plane = (*x.shape[:2], *(axis.stride for axis in axes)), [axis.plane for axis in axes]

    def source(place: Place) -> Place:
        triples = zip(place[2 : len(shape)], place[len(shape) :], axes, strict=True)
        return *place[:2], *(phase + at * axis.stride for phase, at, axis in triples)

    if any(axis.stride > 1 for axis in axes):
        x = graph.read(graph.copy_of(graph.remap(x, (*shape, *plane), source)))
    return graph.reshape(x, (*shape, math.prod(plane)))


def _along_planes(
    graph: GraphBuilder,
    multiply: Multiply,
    planes: Node,
    weight: Node,
    axes: Sequence[_Spatial],
    dtype: np.dtype,
) -> Node:
    batch, (filters, channels, *taps) = planes.shape[0], weight.shape
    groups, sides = planes.shape[1] // channels, [axis.side for axis in axes]
    pitches = dense_strides([axis.plane for axis in axes])
    run = 1 + sum((side - 1) * pitch for side, pitch in zip(sides, pitches, strict=True))
    is_run = run <= 2 * math.prod(sides)
    places, depth = [run] if is_run else sides, channels * math.prod(taps)

    def source(place: Place) -> Place:
        n, group, channel, *rest = place
        moves = [(tap * axis.gap, axis.stride) for tap, axis in zip(rest, axes, strict=False)]
        at = flattened([move // stride for move, stride in moves], pitches)
        at += rest[-1] if is_run else flattened(rest[len(taps) :], pitches)
        return n, group * channels + channel, *(move % stride for move, stride in moves), at

    patches = graph.remap(planes, (batch, groups, channels, *taps, *places), source)
    right = graph.reshape(patches, (batch, groups, depth, math.prod(places)))
    left = graph.reshape(weight, (groups, filters // groups, depth))
    sums = multiply(graph.broadcast(left, (batch, *left.shape)), right, dtype, left.shape[1])
    sums = graph.reshape(sums, (batch, filters, right.shape[-1]))
    steps = pitches if is_run else dense_strides(sides)
    return graph.remap(
        sums, (batch, filters, *sides), lambda at: (*at[:2], flattened(at[2:], steps))
    )


def _across_channels(
    graph: GraphBuilder,
    x: Node,
    weight: Node,
    axes: Sequence[_Spatial],
    padding: Sequence[Sequence[int]],
    dtype: np.dtype,
) -> Node:
    """A depthwise convolution whose rows are too short to fill vectors, with its channels last."""
    (batch, channels, *image), lanes = x.shape, graph.processor.lanes
    taps, sides, rank = weight.shape[2:], [axis.side for axis in axes], len(axes)
    # A block of channels keeps its weights and windows in the first cache.
    block = next(n for n in (*range(4 * lanes, lanes - 1, -lanes), channels) if not channels % n)
    outer = batch, channels // block

    def swapped(y: Node, *shape: int) -> Node:
        matrices = graph.convert(graph.reshape(y, shape), dtype)
        return graph.read(graph.copy_of(graph.transpose(matrices, (0, 1, 3, 2))))

    def source(place: Place) -> Place:
        triples = zip(place[2 : 2 + rank], place[2 + rank : -1], axes, strict=True)
        return *place[:2], *(at * a.stride + tap * a.gap for at, tap, a in triples), place[-1]

    x = graph.reshape(swapped(x, *outer, block, math.prod(image)), (*outer, *image, block))
    x = graph.pad(x, graph.constant(0, dtype), [_NONE, _NONE, *padding, _NONE])
    weight = swapped(weight, 1, outer[1], block, math.prod(taps))
    weight = graph.reshape(weight, (outer[1], *[1] * rank, *taps, block))
    terms = graph.apply("mul", graph.remap(x, (*outer, *sides, *taps, block), source), weight)
    sums = graph.fold("add", terms, range(2 + rank, 2 + 2 * rank))
    return graph.reshape(swapped(sums, *outer, math.prod(sides), block), (batch, channels, *sides))
