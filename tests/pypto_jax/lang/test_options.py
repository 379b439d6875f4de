"""Options, tile shapes, enums and printing."""

import inspect
import io
import pdb

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import pypto_impl
from tests.support import counting


@pytest.mark.parametrize("group", ["runtime", "host", "pass", "codegen", "debug", "verify"])
def test_options_are_stored_and_reset(group):
    put, get = (getattr(pypto, f"{verb}_{group}_options") for verb in ("set", "get"))
    defaults = get()
    put(unknown=3)
    put(unknown=None)
    assert get() == defaults | {"unknown": 3}
    pypto.reset_options()
    assert get() == defaults


def test_pass_options_end_with_their_loop_kernel_or_host_function():
    def scope():
        return pypto.get_pass_options()["sg_set_scope"]

    @pypto.jit(pass_options={"sg_set_scope": 2})
    def kernel(x):
        for _ in pypto.loop(2):
            pypto.set_pass_options(sg_set_scope=3)
            inside = scope()
        return inside, scope()

    @pypto.options(pass_options={"sg_set_scope": 1})
    def host(x, factor=2):
        return kernel(x), scope()

    assert (host(counting(1)), scope()) == (((3, 2), 1), -1)
    assert list(inspect.signature(host).parameters) == ["x", "factor"]


def test_an_early_compile_stage_stops_without_running():
    options = {"compile_stage": pypto.CompStage.TILE_GRAPH}

    @pypto.jit(host_options=options)
    def kernel(x):
        x[:] = x + 1

    with pytest.warns(pypto.KernelWarning, match="before it runs"):
        assert kernel(counting(1))[0] == 0
    options["compile_stage"] = pypto.CompStage.ALL_COMPLETE
    assert kernel(counting(1))[0] == 1


def test_tile_shapes():
    pypto.set_vec_tile_shapes(8, 24)
    pypto.set_cube_tile_shapes([16, 32], [64, 128], [16, 16], enable_split_k=True)
    pypto.set_conv_tile_shapes(l1 := pypto_impl.TileL1Info(*range(1, 9)))
    assert pypto.get_vec_tile_shapes() == [8, 24]
    assert pypto.get_cube_tile_shapes() == [[16, 32], [64, 128, 128], [16, 16], True]
    assert pypto.get_conv_tile_shapes()[::2] == (l1, False)
    for bad in [(), (0, 8), (1,) * 6, (2.5,)]:
        with pytest.raises(pypto.KernelError):
            pypto.set_vec_tile_shapes(*bad)


def test_pass_configs():
    key = pypto.PassConfigKey.KEY_DUMP_GRAPH
    pypto.set_pass_config("strategy", "pass", key, True)
    assert pypto.get_pass_config("strategy", "pass", key, False)
    assert pypto.get_pass_configs("strategy", "pass").dumpGraph
    assert not pypto.get_pass_default_config(key, False)


def test_data_types_and_elements():
    sizes = {"BOOL": 1, "BF16": 2, "INT32": 4, "DOUBLE": 8, "HF8": 1, "FP8E5M2": 1}
    assert {n: pypto.bytes_of(getattr(pypto.data_type, f"DT_{n}")) for n in sizes} == sizes
    element = pypto.element(pypto.DT_FP16, 1.5)
    assert (element.dtype, element.value) == (pypto.DataType.DT_FP16, 1.5)
    with pytest.raises(AttributeError):
        element.value = 2
    with pytest.raises(pypto.KernelError, match="DT_HF8 is not supported"):
        pypto.tensor([1], pypto.DT_HF8)


def test_a_named_graph_runs_eagerly():
    x = counting(2)
    with pypto.function("graph", [tensor := pypto.from_numpy(x)], [tensor]):
        for i in pypto.loop(2):
            if pypto.cond(i == 1):
                tensor[i:] = tensor[i:] + 5
    assert x.tolist() == [0, 6]


def test_printing_follows_the_run(run, capsys):
    def kernel(x):
        for i in pypto.loop(0, 5, 2):
            pypto.debug_print("{tile}", i, pypto.view(x, [2], [i]))
            pypto.pass_verify_print("last", cond=pypto.is_loop_end(i))

    run(kernel, counting(5, dtype=np.int32))
    jax.effects_barrier()
    lines = ["{tile} 0 [0 1]", "{tile} 2 [2 3]", "{tile} 4 [4]", "last"]
    assert capsys.readouterr().out.splitlines() == lines


def test_eager_mode_stops_in_pdb_with_real_values():
    shown = io.StringIO()
    commands = io.StringIO("p np.asarray(doubled).tolist()\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False)

    @pypto.jit
    def kernel(x):
        doubled = x * 2
        debugger.set_trace()
        x[:] = doubled

    assert kernel.eager(counting(3)).tolist() == [0, 2, 4]
    assert "[0.0, 2.0, 4.0]" in shown.getvalue()


def test_a_missing_name_says_so():
    with pytest.raises(pypto.KernelError, match="has no `no_such_op`"):
        pypto.no_such_op  # noqa: B018
    assert not hasattr(pypto, "no_such_op")
