"""NPUs under torch.compile, which works out each tensor's device without allocating.

So graphs say "cpu", and each node keeps the place that it named. The places of a graph's results,
and which of its moves must copy, follow from those of its inputs at each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from . import _moves, _tracking
from ._placement import (
    CPU,
    Place,
    as_cpu,
    follow,
    is_framework,
    is_npu,
    is_ours,
    place_named,
    place_of,
)
from ._tracking import TRACKER

_PLACE = "npu_place"


def _named_device(kind: str, target: Any, args: Any, kwargs: Any) -> Any:
    given = kwargs.get("device", args[1] if len(args) > 1 else None)
    if (kind, target) == ("call_method", "npu"):
        return "npu" if given is None else given
    if (kind, target) == ("call_method", "cpu"):
        return CPU
    device = given if (kind, target) == ("call_method", "to") else kwargs.get("device")
    return device if is_ours(device) else None


def on_cpu(create_node: Callable[..., fx.Node]) -> Callable[..., fx.Node]:
    @functools.wraps(create_node)
    def create(
        tracer: object, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
    ) -> fx.Node:
        if (device := _named_device(kind, target, args, kwargs)) is None:
            return create_node(tracer, kind, target, args, kwargs, *rest, **named)
        place = place_named(device)
        if kind == "call_method" and target == "npu":
            target, args, kwargs = "to", (args[0], CPU), {}
        elif kind == "call_method" and target == "cpu":
            target, args = "to", (args[0], CPU)
        elif kind == "call_method" and any(map(is_npu, args)):
            args = tuple(map(as_cpu, args))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": as_cpu(kwargs["device"])}
        node = create_node(tracer, kind, target, args, kwargs, *rest, **named)
        node.meta[_PLACE] = place
        return node

    return create


class _Placing(NamedTuple):
    copies: frozenset[fx.Node]
    results: list[Place]


def _placing(graph: fx.Graph, inputs: Sequence[Place]) -> _Placing:
    places = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    copies = set()
    for node in (node for node in graph.nodes if node not in places):
        known = (places[x] for x in node.all_input_nodes if places[x] is not None)
        places[node] = node.meta.get(_PLACE, next(known, None))
        if node.target == "to" and _PLACE in node.meta and places[node] != places[node.args[0]]:
            copies.add(node)
    (output,) = graph.find_nodes(op="output")
    return _Placing(frozenset(copies), [places.get(x) for x in output.args[0]])


def _places_of(inputs: Sequence[Any]) -> tuple[Place, ...]:
    return tuple(place_of(x) if isinstance(x, torch.Tensor) else None for x in inputs)


def _with_places(call_compiler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_compiler)
    def compile_graph(output: Any, module: fx.GraphModule, *examples: Any) -> Any:
        graph = module.graph
        if not (_tracking.is_on() or any(x.meta.get(_PLACE) is not None for x in graph.nodes)):
            return call_compiler(output, module, *examples)
        placing = functools.cache(functools.partial(_placing, graph))

        def with_copies(copies: frozenset[fx.Node]) -> fx.Graph:
            twins: dict[fx.Node, fx.Node] = {}
            twin = fx.Graph()
            twin.output(twin.graph_copy(graph, twins))
            for node in copies:
                twins[node].update_kwarg("copy", True)
            return twin

        usual = placing(_places_of([argument.example for argument in output.graphargs])).copies
        module.graph = with_copies(usual)
        forms = {usual: call_compiler(output, module, *examples)}

        def run(*inputs: Any) -> Any:
            copies, places = placing(_places_of(inputs))
            if copies not in forms:  # torch has no guard on a place, so this runs uncompiled.
                forms[copies] = fx.GraphModule(module, with_copies(copies))
            with _tracking.making_on(next((x for x in places if x is not None), None), inputs):
                results = _tracking.paused(forms[copies], *inputs)
            for result, place in zip(results, places, strict=True):
                if place is not None:
                    _moves.watch()
                    follow(result, inputs, place)
            return results

        return run

    return compile_graph


def extend_dynamo() -> None:
    """Inside a compiled function, every tensor says that it is on the current NPU."""
    from torch._dynamo import utils
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import ConstantVariable, TensorVariable
    from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState as Modes

    initialise, set_modes = Modes.__init__, utils.set_torch_function_mode_stack
    # Dynamo would trace the tracker's own code at each op. So it is hidden, and then put back.
    Modes.__init__ = lambda self, modes, *rest, **named: initialise(
        self, [x for x in modes if x is not TRACKER], *rest, **named
    )
    utils.set_torch_function_mode_stack = lambda modes: set_modes(
        [*modes, *[TRACKER] * (_tracking.is_on() and TRACKER not in modes)]
    )
    device_of: Callable[..., object] = TensorVariable.method_attr_device

    def device(tensor: Any, translator: Any) -> object:
        module = translator.f_globals.get("__name__") or ""
        if tensor.device == CPU and _tracking.is_on() and not is_framework(module):
            return ConstantVariable.create(torch.device("npu", torch.npu.current_device()))
        return device_of(tensor, translator)

    TensorVariable.method_attr_device = device
    TensorVariable.method_attr_is_npu = lambda tensor, translator: ConstantVariable.create(
        tensor.device == CPU and _tracking.is_on()
    )
    OutputGraph.call_user_compiler = _with_places(OutputGraph.call_user_compiler)
