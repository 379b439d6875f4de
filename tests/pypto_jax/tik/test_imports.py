"""The module names that unchanged programs import."""

import itertools
import subprocess
import sys
import textwrap

import pytest

import pypto_jax
from pypto_jax import KernelError, KernelWarning


@pytest.fixture(autouse=True)
def aliases():
    pypto_jax.alias_imports()


def test_aliases_are_the_very_same_modules():
    import pypto
    import pypto.frontend
    import tbe.tik
    from pypto.runtime import __name__ as runtime_name
    from te import tik

    finders = list(sys.meta_path)
    pypto_jax.alias_imports()
    assert sys.meta_path == finders
    assert pypto is pypto_jax and sys.modules["pypto.frontend"] is pypto_jax.frontend
    assert tik is tbe.tik is pypto_jax.tik
    assert (runtime_name, tik.__spec__.name) == ("pypto_jax.runtime", "pypto_jax.tik")
    with pytest.raises(ImportError):
        import pypto.nothing


def test_nothing_is_aliased_unasked_and_an_installed_tvm_stays(tmp_path):
    (tmp_path / "tvm.py").write_text("REAL = True")
    script = f"""
        import importlib.util, sys
        sys.path.append({str(tmp_path)!r})
        import pypto_jax.tik
        assert not any(map(importlib.util.find_spec, ["pypto", "tbe", "te", "topi"]))
        pypto_jax.alias_imports()
        import tvm, tbe
        assert tvm.REAL
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_platform_queries():
    import te.platform.cce_params as params
    from tbe.common.platform import platform_info, set_current_compile_soc_info
    from te import platform, tik
    from topi.cce import util

    assert platform.cce_conf.get_soc_spec(platform.cce_conf.UB_SIZE) == 253952
    assert platform.CceProductParams().getParams("L1_Buffer") == 1048576
    assert platform.cce_intrin.get_bit_len("float16") == 16 and platform.scope_gm == tik.scope_gm
    assert (params.VECTOR_INST_BLOCK_WIDTH, params.VECTOR_INST_MAX_REPEAT_TIMES) == (256, 255)
    assert util.get_product_version() == util.VERSION_MINI
    queries = [("tik.vexp", "float16"), ("tik.vdiv", "float32"), ("tik.vconv", "s322f32")]
    queries += [("tik.vconv", "f322s32r"), ("tik.vmaxs",), ("tik.data_move_pad",)]
    for soc, supported in (
        ("Ascend310", 1),
        ("Ascend910", 4),
        ("Ascend310P3", 5),
        ("Ascend910B4", 6),
    ):
        set_current_compile_soc_info(soc)
        answers = [platform_info.api_check_support(*query) for query in queries]
        assert answers == [True] * supported + [False] * (6 - supported)
    assert platform.intrinsic_check_support("Intrinsic_vexp", "float32")
    cloud = tik.Dprofile("v100", "cloud")
    assert (cloud.get_aicore_num(), cloud.get_product_name()) == (32, "cloud")
    assert tik.Dprofile().get_unified_buffer_size() == 196608
    for unknown in (
        lambda: set_current_compile_soc_info("Ascend9000"),
        lambda: platform.get_soc_spec("L2_SIZE"),
    ):
        with pytest.raises(KernelError, match="no figure"):
            unknown()


def test_every_spelling_of_a_query_gets_one_answer():
    from te import platform

    spellings = {"vdiv": "vdiv", "vlog": "vln", "vsubs": "vadds", "sum": "vcadd", "vcmpsel": "vsel"}
    for soc, dtype in itertools.product(("Ascend310", "Ascend910"), ("float32", "int32")):
        platform.set_current_compile_soc_info(soc)
        for theirs, ours in spellings.items():
            answer = platform.api_check_support(f"tik.{ours}", dtype)
            assert platform.api_check_support(f"te.lang.cce.{theirs}", dtype) == answer
    assert platform.api_check_support("te.lang.cce.vdiv", "float32")
    for query in (("te.lang.cce.vnothing", "float32"), ("tik.vadd", "bfloat16")):
        with pytest.warns(KernelWarning, match="may answer True"):
            assert not platform.api_check_support(*query)


@pytest.mark.parametrize(
    ("soc", "core_type", "cores", "ub", "has"),
    [
        ("Ascend910", "AiCore", 32, 262144, {"load3dv1", "mmad", "vadd"}),
        ("Ascend610", "AiCore", 8, 262144, {"load3dv1", "mmad", "vadd", "vbi"}),
        ("BS9SX1AA", "VectorCore", 7, 262144, {"vadd"}),
        ("Ascend910_9372", "VectorCore", 40, 196608, {"mmad", "vadd"}),
        ("Ascend910_9391", "AiCore", 24, 196608, {"mmad", "vadd"}),
        ("Ascend950PR_9589", "AiCore", 32, 253952, {"mmad", "vadd"}),
        ("Ascend950DT_950x", "AiCore", 28, 253952, {"mmad", "vadd"}),
        ("Hi3796CV300ES", "AiCore", 1, 196608, {"load3dv1", "mmad", "vadd"}),
        ("SD3403", "AiCore", 1, 196608, {"load3dv1", "mmad", "vadd", "vbi"}),
    ],
)
def test_each_chip_has_its_figures_and_instructions(soc, core_type, cores, ub, has):
    from tbe import tik
    from tbe.common import platform

    platform.set_current_compile_soc_info(soc, core_type)
    profile = tik.Tik().d_profiling
    assert (profile.get_aicore_num(), profile.get_unified_buffer_size()) == (cores, ub)
    assert platform.get_soc_spec("SOC_VERSION") == soc
    names = ("load3dv1", "mmad", "vadd", "vbi")
    assert {name for name in names if platform.api_check_support(f"tik.{name}", "float16")} == has
    assert platform.api_check_support("tik.vadd", "float32") == (cores > 1)


def test_names_that_operators_import_beside_tik():
    from te.platform import cce_params, insn_cmd
    from te.platform.cce_build import build_config, build_config_update
    from te.utils import check_para
    from topi.cce import util

    names = {}
    exec("from te.utils.op_utils import *", names)
    assert names["math"].ceil(1.5) == 2 and names["OP_ERROR_CODE_009"] != names["OP_ERROR_CODE_000"]
    assert (cce_params.BLOCK_IN, cce_params.BLOCK_REDUCE, cce_params.BLOCK_VECTOR) == (16, 16, 1)
    assert insn_cmd.DMA_COPY != insn_cmd.ADD and build_config_update(build_config, "key", 1)
    assert [util.axis_transfrom_5d(axis, "NHWC") for axis in (0, 1, 2, 3, -1)] == [0, 2, 3, 1, 1]
    util.compare_tensor_dict_key({"shape": (2,)}, {"shape": [2]}, "shape")
    with pytest.raises(KernelError, match="one dtype"):
        util.compare_tensor_dict_key({"dtype": "int8"}, {"dtype": "int32"}, "dtype")
    with pytest.raises(KernelError, match="at most 200"):
        check_para.check_kernel_name("k" * (util.MAX_KERNEL_NAEM_LEN + 1))


def test_registration_leaves_the_function_working():
    import te.lang.dynamic
    from mindspore.ops.op_info_register import DataType, TBERegOp, op_info_register
    from tbe.common.register import register_operator
    from te import tvm  # noqa: F401
    from te.platform.fusion_manager import fusion_manager
    from topi import generic  # noqa: F401

    info = TBERegOp("Add").input(0, "x").dtype_format(DataType.F32_Default).get_op_info()
    for decorator in (
        op_info_register(info),
        register_operator("Add"),
        te.op.register_operator("Add"),
        fusion_manager.register("add"),
    ):
        assert decorator(abs)(-2) == 2
    te.op.add_compile_info("cores", 2)
    assert te.op.get_compile_info()["cores"] == 2 and info["op_name"] == "Add"


def test_parameter_checks():
    from tbe.common.utils import para_check
    from te.utils.error_manager import error_manager_vector
    from topi.cce import util

    names = {}
    exec("from te.utils.op_utils import *", names)

    @names["check_op_params"](names["REQUIRED_INPUT"], para_check.OPTION_ATTR_INT, "KERNEL_NAME")
    def operator(x, axis=None, kernel_name="k"):
        return axis

    assert operator({}, 3) == 3 and operator({}, None, kernel_name="a") is None
    assert util.check_tensor_shape_size((2, 3)) == 6 and util.axis_check(4, -1) == 3
    para_check.check_dtype("float16", ("float16"))
    para_check.check_shape((-1, 4), min_rank=2, param_name="x")
    for bad in (
        lambda: operator([], 3),
        lambda: operator({}, axis="3"),
        lambda: util.check_input_type(dict)(operator)(1),
        lambda: para_check.check_dtype("float", ("float16")),
        lambda: para_check.check_shape((4,), min_rank=2),
        lambda: util.check_shape_rule((0, 2)),
        lambda: util.check_shape_size((4, 4), 15),
        lambda: util.check_kernel_name("a b"),
        lambda: util.axis_check(2, 2),
        lambda: error_manager_vector.raise_err_specific_reson("op", "too wide"),
    ):
        with pytest.raises(KernelError):
            bad()


def test_the_adapter_the_context_and_acl():
    import acl
    import tbe
    from impl.util.platform_adapter import tbe_context, tbe_platform, tik

    tbe_platform.set_current_compile_soc_info("Ascend310P3")
    assert acl.get_soc_name() == "Ascend310P3" and tik is pypto_jax.tik
    tbe.common.context.get_context().add_compile_info("vars", {"cores": 8})
    assert tbe_context.get_context().get_compile_info()["vars"] == {"cores": 8}


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_users_impl_package_comes_first(has_adapter, tmp_path, monkeypatch):
    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "impl"]:
            del sys.modules[name]

    (tmp_path / "impl/util").mkdir(parents=True)
    (tmp_path / "impl/own.py").write_text("from impl.util.platform_adapter import tik")
    if has_adapter:
        (tmp_path / "impl/util/platform_adapter.py").write_text("tik = 'theirs'")
    monkeypatch.syspath_prepend(tmp_path)
    forget()
    from impl.own import tik

    forget()
    assert tik == ("theirs" if has_adapter else pypto_jax.tik)


def test_distributed_says_why_it_is_missing():
    import pypto

    with pytest.raises(KernelError, match="no public description"):
        pypto.distributed.all_reduce()
