"""Host code as for the chip. It changes torch for good, so test_torch_npu.py runs it apart."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypto
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor

DEVICES = ["npu", "npu:0", "npu:5", torch.device("npu"), torch.device("npu", 0)]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def double_into(x, out):
    pypto.set_vec_tile_shapes(8)
    out[:] = x + x


@pypto.frontend.jit
def doubled(x):
    pypto.set_vec_tile_shapes(8)
    return x + x


def doubling(x):
    out = torch.empty(x.shape, device=x.device)
    double_into(x, out)
    return out


@pytest.mark.parametrize("device", DEVICES, ids=repr)
def test_factories_and_moves(device):
    host = torch.arange(3.0)
    made = {
        (0, 0, 0): [torch.zeros(3, device=device), torch.zeros_like(host, device=device)],
        (1, 1, 1): [torch.full((3,), 1.0, device=device), host.new_ones(3, device=device)],
        (0, 1, 2): [
            torch.arange(3, device=device),
            torch.tensor([0, 1, 2], device=device),
            torch.as_tensor(np.arange(3), device=device),
            torch.linspace(0, 2, 3, device=device),
            torch.randperm(3, device=device).sort().values,
            host.to(device),
            host.to(device, torch.float16, non_blocking=True),
            host.to(dtype=torch.int32, device=device),
            host.npu(device),
            host.pin_memory().npu(non_blocking=True),
        ],
    }
    for expected, tensors in made.items():
        for tensor in tensors:
            assert tuple(tensor.cpu().numpy()) == expected and tensor.is_npu
    assert torch.eye(2, device=device).tolist() == [[1, 0], [0, 1]]
    assert torch.tril_indices(2, 2, device=device).tolist() == [[0, 1, 1], [0, 0, 1]]
    assert torch.randint(3, 4, (2,), device=device).tolist() == [3, 3]


def test_a_move_is_a_copy_unless_the_tensor_is_there_already():
    host = torch.ones(3)
    x = host.npu()
    before = x.cpu()
    derived = x * 5
    derived_before = derived.to("cpu")
    double_into(x, x[:].npu().to("npu:0"))
    double_into(derived, derived.to(x.device))
    assert [t.tolist() for t in (host, before, x)] == [[1] * 3, [1] * 3, [2] * 3]
    assert [t.tolist() for t in (derived_before, derived)] == [[5] * 3, [10] * 3]
    assert before.cpu() is before and x.npu() is x


def test_devices_compare_as_programs_expect():
    x = torch.ones(3, device="npu:0")
    for tensor in (x, x + 1, doubled(x), x[1:], torch.empty_like(x)):
        device = tensor.device
        assert device.type == "npu" and device.type in ("npu", "cuda") and device.index == 0
        assert device == x.device == torch.device("npu:0") and not device != x.device  # noqa: SIM202
        assert len({device, x.device}) == 1 and device.type in {"npu", "cuda"}
        assert isinstance(device, torch.device) and device.type != "cuda"
        assert torch.ones(1, device=device).to(device).item() == 1
        assert torch.nn.Linear(1, 1, device=device).to(device)(x[:1]).is_npu
        with torch.npu.device(device), device:
            assert torch.ones(1).item() == 1
    assert str(x.device) == "npu:0" and copy.deepcopy(x.device) == torch.device("npu:0")
    assert x.cpu().device == torch.device("cpu") and not x.cpu().is_npu
    assert x.to("meta").device.type == "meta" and not x.to("meta").is_npu


def place(tensor):
    return str(tensor.device)


def test_results_follow_their_operands():
    host, x = torch.ones(3), torch.ones(3, device="npu:1")
    on_the_npu = [
        *(torch.zeros_like(x), x.new_empty(2), x * 2, 2 - x, x.clone(), x.half(), x[[0, 1]]),
        *(torch.cat([x, x]), *x.sort(), *x.split(1), torch.add(input=x, other=1), doubled(x)),
        *(torch.nn.functional.gelu(x), host.type_as(x), host.to(x), copy.deepcopy(x), twice(x)),
        *(doubled.check(x), doubled.eager(x), doubled.as_torch()(x), x * torch.tensor(2.0)),
        *(torch.func.vmap(torch.sin)(x), torch.func.grad(torch.sum)(x)),
    ]
    assert x.get_device() == 1 and set(map(place, on_the_npu)) == {"npu:1"}
    on_the_host = [
        *(host + 1, doubled(host), host.copy_(x), host.view_as(x), x.cpu() + 1, x.to(host)),
        *(torch.zeros_like(x, device="cpu"), torch.add(x, x, out=host), x.to(host.device)),
    ]
    assert set(map(place, on_the_host)) == {"cpu"} and not any(y.is_npu for y in on_the_host)
    assert type(x.device) is torch.device and x.device != host.device


def test_a_move_copies_exactly_between_devices():
    x, host = torch.ones(3, device="npu:0"), torch.ones(3)
    y = torch.zeros_like(x)
    double_into(x, y.npu())
    double_into(x, host.to(x.device))
    other = x.to("npu:1")
    double_into(other, other)
    assert [t.tolist() for t in (x, y, host, other)] == [[1] * 3, [2] * 3, [1] * 3, [2] * 3]


def test_a_checked_run_finds_tensors_on_different_devices():
    x = torch.ones(3, device="npu:0")
    for out, words in ((torch.ones(3), "the host"), (x.to("npu:1"), "npu:1")):
        (finding,) = double_into.findings(x, out)
        assert finding.kind == "device" and f"`out` is on {words}" in finding.cause
    assert not double_into.findings(x, x + 1) and not double_into.findings(x.cpu(), x.cpu())


def test_operators_and_graphs_cause_no_false_finding(monkeypatch):
    monkeypatch.setattr("pypto_jax._call.checking.checks_every_call", True)
    x, operator = torch.ones(3).npu(), double_into.as_torch()

    def step(x):
        return operator(x, x + 1) + operator(x * 2, x)

    assert step(x).tolist() == torch.compile(step, backend="aot_eager")(x).tolist() == [6] * 3


def test_places_are_known_in_a_backward_pass():
    seen = []

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return doubling(x)

        @staticmethod
        def backward(context, gradient):
            out = torch.zeros_like(gradient)
            double_into(gradient.contiguous(), out.npu())
            seen.append(place(gradient))
            return out

    host, model = torch.ones(3, requires_grad=True), torch.nn.Linear(3, 3).npu()
    (Doubling.apply(model(host.npu())) * 3).sum().backward()
    assert seen == ["npu:0"] and model.bias.grad.tolist() == [6] * 3
    assert (place(model.bias.grad), place(host.grad)) == ("npu:0", "cpu")
    gradients = torch.autograd.grad(model(host.npu()).sum(), (host, model.bias))
    assert list(map(place, gradients)) == ["cpu", "npu:0"]
    assert place(model.to("cpu").bias) == "cpu" == place(model.npu().cpu().weight)


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_compiled_function_moves_as_a_plain_one_does(backend):
    def step(x):
        y = x.npu()
        y += 1
        return y * 2, (y * 3).cpu(), torch.ones(2)

    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for x, after in ((torch.ones(2), 1), (torch.ones(2).npu(), 2), (torch.ones(2), 1)):
        results = compiled(x)
        assert list(map(place, results)) == ["npu:0", "cpu", "cpu"]
        assert results[0].tolist() == [4, 4] and x.tolist() == [after] * 2


def test_default_devices():
    with torch.device("npu"):
        assert torch.nn.Linear(2, 3)(torch.ones(2)).shape == (3,)
        assert doubled(torch.ones(2)).tolist() == [2, 2]
    torch.set_default_device("npu:0")
    try:
        assert str(torch.tensor([1.0]).device) == "npu:0"
        assert doubling(torch.ones(2)).tolist() == [2, 2]
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
def test_a_module_trains_as_on_the_cpu(optimiser):
    plain = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    moved, x = copy.deepcopy(plain), torch.randn(5, 3)
    weight = moved[0].weight
    assert moved.npu() is moved and moved[0].weight is weight
    for model, data in ((plain, x), (moved, x.npu())):
        step = optimiser(model.parameters(), lr=0.1)
        model(data).pow(3).sum().backward()
        step.step()
    saved = io.BytesIO()
    torch.save(copy.deepcopy(moved).state_dict(), saved)
    saved.seek(0)
    torch.testing.assert_close(torch.load(saved, map_location="npu:0"), plain.state_dict())


def test_seeds_and_generators():
    expected = torch.randn(4, generator=torch.Generator().manual_seed(7))
    for seed in (torch.manual_seed, torch.npu.manual_seed, torch.npu.manual_seed_all):
        seed(7)
        assert torch.equal(torch.randn(4, device="npu"), expected)
    generator = torch.Generator(device="npu:0").manual_seed(7)
    assert torch.equal(torch.randn(4, device="npu", generator=generator), expected)
    assert isinstance(torch.default_generator, torch.Generator)
    with torch.random.fork_rng():
        first = torch.rand(2, device="npu")
    assert torch.equal(torch.rand(2, device="npu"), first)


def test_autocast():
    x = torch.ones(2, 2).npu()
    for context, dtype in (
        (torch.autocast("npu"), torch.float16),
        (torch.autocast(device_type=x.device.type, dtype=torch.bfloat16), torch.bfloat16),
        (torch.npu.amp.autocast(), torch.float16),
        (torch.npu.amp.autocast(enabled=False), torch.float32),
    ):
        with context:
            assert (x @ x).dtype == dtype
    assert torch.npu.amp.GradScaler(init_scale=4.0).scale(x.sum()).item() == 16


def test_devices_streams_events_and_memory():
    import torch_npu
    from torch_npu.npu import current_device

    assert torch_npu.npu is torch.npu and torch.npu.is_available() and torch.npu.device_count() == 1
    torch.npu.config.allow_internal_format = True
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.set_device("npu:3")
    assert current_device() == 3 == torch.ones(1).npu().device.index
    torch.npu.set_device(0)
    side, (start, end) = torch.npu.Stream(), [torch.npu.Event(enable_timing=True) for _ in "ab"]
    start.record()
    with torch.npu.stream(side):
        assert torch.npu.current_stream() is side
        side.record_event(end)
    torch.npu.current_stream().wait_stream(side)
    torch.npu.synchronize()
    torch.accelerator.synchronize()
    assert torch.npu.current_stream() is torch.npu.default_stream() and start.elapsed_time(end) > 0
    torch.npu.empty_cache()
    free, total = torch.npu.mem_get_info()
    assert torch.npu.max_memory_allocated() <= free <= total
    assert torch.npu.get_device_properties(0).total_memory == total
    batches = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.npu().tolist() for batch in batches] == [[0, 1], [2, 3]]


def test_the_profiler_sees_the_hosts_operators():
    from torch_npu import profiler

    config = profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.NPU], experimental_config=config
    ) as p:
        torch.ones(2).npu().cos()
    assert "aten::cos" in [event.name for event in p.events()]


LIBRARY = torch.library.Library("chip", "FRAGMENT")
BY_KEY = torch.library.Library("chip", "IMPL", "NPU")
REGISTRATIONS = {
    "method": lambda name: LIBRARY.impl(name, doubling, "NPU"),
    "private": lambda name: LIBRARY.impl(name, doubling, "PrivateUse1"),
    "decorator": lambda name: torch.library.impl(LIBRARY, name, "NPU")(doubling),
    "key": lambda name: torch.library.impl(f"chip::{name}", "NPU")(doubling),
    "device": lambda name: torch.library.register_kernel(f"chip::{name}", "npu", doubling),
    "library": lambda name: BY_KEY.impl(name, doubling),
}


@pytest.mark.parametrize("cpu_kernel", ["never", "before", "after"])
@pytest.mark.parametrize("way", REGISTRATIONS)
def test_an_operator_for_the_npu_is_called(way, cpu_kernel):
    name = LIBRARY.define(f"{way}_{cpu_kernel}(Tensor x) -> Tensor")
    if cpu_kernel == "before":
        LIBRARY.impl(name, torch.neg, "CPU")
    REGISTRATIONS[way](name)
    if cpu_kernel == "after":
        LIBRARY.impl(name, torch.neg, "CPU")
    assert getattr(torch.ops.chip, name)(torch.ones(2).npu()).tolist() == [2, 2]


def test_torchs_own_operators_cannot_be_replaced():
    with pytest.raises(pypto.KernelError, match="namespace of your own"):
        torch.library.Library("aten", "IMPL").impl("neg", doubling, "PrivateUse1")


@torch.library.custom_op("chip::twice", mutates_args=(), device_types="npu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return doubling(x)


twice.register_fake(torch.empty_like)


def host_code(x):
    assert x.is_npu and x.device.type == "npu"
    y = twice(x) + torch.ones(3, device="npu:0") + torch.arange(3, device=x.device)
    z = torch.full((3,), 10.0).npu() + torch.full((3,), 100.0).to(torch.device("npu"))
    return (y + z.to("npu")).cpu()


def test_other_threads():
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda k: host_code(torch.full((3,), k, device="npu")), [1.0, 2.0])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.neg, torch.ones(1).npu()).result().is_npu
    assert [x.tolist() for x in results] == [[113, 114, 115], [115, 116, 117]]


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_torch_compile(backend):
    torch.compiler.reset()
    compiled = torch.compile(host_code, backend=backend, fullgraph=True, dynamic=True)
    assert compiled(torch.ones(3).npu()).tolist() == [113, 114, 115]


def test_torch_compile_steps_around_a_kernel():
    @torch.compiler.allow_in_graph
    def opaque(x):
        return torch.empty_like(x) if isinstance(x, FakeTensor) else doubling(x)

    def model(x):
        with torch.autocast("npu", enabled=False):
            y = opaque(doubling(x + 1))
        torch.npu.synchronize()
        return doubled(y) + 1

    compiled = torch.compile(model, backend="eager")
    for value in (1.0, 2.0):
        assert compiled(torch.full((2,), value).npu()).tolist() == [8 * value + 9] * 2


def test_a_graph_replays_the_call_that_it_captured():
    x, out, options = torch.ones(3).npu(), torch.zeros(3).npu(), {"scale": 2.0}

    @pypto.frontend.jit
    def scaled(tensors, options):
        tensors[1][:] = tensors[0] * options["scale"]

    tensors, graph = [x, out], torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        scaled(tensors, options)
    tensors[0], options["scale"] = x * 100, 5.0
    graph.replay()
    assert out.tolist() == [2] * 3


def test_a_graph_does_nothing_until_it_is_replayed():
    x, total, count = torch.ones(3).npu(), torch.ones(3).npu(), torch.zeros(1).npu()
    compiled, graph = torch.compile(host_code, backend="eager"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        y = doubled(compiled(x * 2)[1:]) + 1
        double_into(total, total)
        count += 1
        with pytest.raises(pypto.KernelError, match="no values"):
            count.item()
    assert (total.tolist(), count.item()) == ([1, 1, 1], 0)
    for value in (3.0, 5.0):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [2 * (4 * value + 111 + k) + 1 for k in (1, 2)]
    assert (total.tolist(), count.item()) == ([4, 4, 4], 2)


def test_the_rest_says_that_it_is_missing():
    import torch_npu
    from torch_npu import npu_ffn  # As transformers does.

    x = torch.ones(2, 2)
    for use in (
        lambda: npu_ffn(x),
        lambda: torch_npu.npu_moe_init_routing(x),
        lambda: torch.npu.get_npu_overflow_flag(),
        lambda: torch_npu.npu_dynamic_quant(x, dst_type=torch.float8_e5m2),
    ):
        with pytest.raises(pypto.KernelError, match="is missing"):
            use()
    assert not hasattr(torch_npu, "npu_moe_init_routing")


def test_transfer_to_npu():  # Last, because it stays.
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    assert torch.cuda.is_available()
    torch.cuda.set_device(0)
    model = torch.nn.Linear(3, 3).cuda().to("cuda:0")
    x = torch.ones(3, device=torch.device("cuda")) + torch.ones(3).cuda() + torch.ones(3).to("cuda")
    with torch.autocast("cuda"):
        assert model(x).dtype == torch.float16
    torch.cuda.synchronize()
    assert x.is_cuda and doubling(x).tolist() == [6, 6, 6]
    assert isinstance(torch.Generator("cuda"), torch.Generator)
    with torch.device("meta"):
        assert torch.ones(1).is_meta
