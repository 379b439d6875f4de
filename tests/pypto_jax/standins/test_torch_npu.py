"""The NPU that torch gains. Each test has a process of its own, because torch stays changed."""

import pathlib
import textwrap

import pytest

from tests.support import python

pytest.importorskip("torch")


def run(script, cwd):
    result = python("-c", textwrap.dedent(script), cwd=cwd)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_host_code(marks):
    programs = sorted(pathlib.Path(__file__).parent.glob("npu_*.py"))
    switch = ["-p", "pypto_jax._pytest_plugin", "--pypto-jax", "--show-capture=no", "-m", marks]
    result = python("-m", "pytest", "-q", *switch, *programs, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert result.returncode == 0, result.stdout + result.stderr


def test_torch_has_no_npu_until_asked_even_if_it_came_first(tmp_path):
    script = """
        import importlib.util, pypto_jax, torch
        assert not hasattr(torch, "npu") and not importlib.util.find_spec("torch_npu")
        pypto_jax.load_ipython_extension(None)
        host = torch.ones(2)
        assert host.cpu() is host and type(host.device) is torch.device and not host.is_npu
        assert torch.ones(2, device="npu").tolist() == [1, 1]
    """
    run(script, tmp_path)


def test_the_first_use_may_be_under_a_default_device(tmp_path):
    script = """
        import pypto_jax, torch
        pypto_jax.alias_imports()
        with torch.device("npu"):
            x = torch.tensor([1.0])
        assert (x + 1).is_npu and not torch.ones(1).is_npu
    """
    run(script, tmp_path)


@pytest.mark.slow
def test_a_script_for_two_cards(tmp_path):
    script = """
        import os, pypto, torch, torch_npu
        import torch.distributed as dist
        rank = int(os.environ["LOCAL_RANK"])
        assert torch.npu.device_count() == 2
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", device_id=torch.device("npu", rank))
        x = pypto.jit(lambda x: x * 2)(torch.full((3,), rank + 1.0, device="npu"))
        dist.all_reduce(x, group=dist.new_group([0, 1], backend="hccl"))
        dist.barrier()
        names = [None, None]
        dist.all_gather_object(names, str(x.device))
        assert x.tolist() == [6] * 3 and names == ["npu:0", "npu:1"]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).npu())
        model(x * rank).sum().backward()
        assert model.module.weight.grad.tolist() == [[3] * 3]
        dist.destroy_process_group()
    """
    (tmp_path / "cards.py").write_text(textwrap.dedent(script))
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ours = ["--nproc-per-node=2", "-m", "pypto_jax", "run", "cards.py"]
    result = python("-m", *torchrun, *ours, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_torch_is_imported_only_by_the_program(tmp_path):
    script = """
        import importlib.util, sys, pypto_jax
        pypto_jax.alias_imports()
        import pypto, tbe
        pypto.ones(2) + 1
        assert all(map(importlib.util.find_spec, ["torch", "torch_npu"]))
        assert "torch" not in sys.modules
        from torch_npu.npu import amp, is_available
        import torch.npu
        assert is_available() and torch.ones(1).npu().is_npu
    """
    run(script, tmp_path)


def test_real_packages_are_never_shadowed(tmp_path):
    for name in ("torch_npu", "tbe"):
        (tmp_path / f"{name}.py").write_text("REAL = True")
    (tmp_path / "pypto").mkdir()  # A folder of examples, not a package.
    script = """
        import pypto_jax, pytest
        with pytest.warns(pypto_jax.KernelWarning, match="^tbe is installed"):
            pypto_jax.alias_imports()
        import pypto, tbe, torch, torch_npu
        assert tbe.REAL and torch_npu.REAL and not hasattr(torch, "npu") and pypto is pypto_jax
    """
    run(script, tmp_path)
