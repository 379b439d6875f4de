"""An operator as a user writes it. It passes `mypy --strict` and pyright."""

from typing import assert_type

import numpy as np

from pypto_jax import tik


def double(length: int) -> tik.Tik:
    t = tik.Tik(tik.Dprofile("v100", "cloud"))
    x = t.Tensor("float32", (length,), name="x", scope=tik.scope_gm)
    y = t.Tensor("float32", [length], tik.scope_gm, "y")
    factor = t.InputScalar("float32", "factor")
    tile = min(128, tik.get_soc_spec("UB_SIZE") // 4)
    with t.for_range(0, 2, block_num=2) as core:
        ub = t.Tensor("float32", (tile,), name="ub", scope=tik.scope_ubuf)
        start = t.Scalar("int32", init_value=core * tile)
        assert_type(start + 1, tik.Expr)
        with t.if_scope(tik.all(start < length, core != 2, core == core)):
            t.data_move(ub, x[start:], 0, 1, ub.shape[0] / 8, 0, 0)
            t.vec_muls(64, ub, ub, factor, repeat_times=2, dst_rep_stride=8, src_rep_stride=8)
            t.vsel([0, 2**64 - 1], 0, ub, t.vcmp_ge(64, ub, ub, 1, 1), ub, ub, 1, 1, 1, 1)
            ub[0] = ub[0] + 0
            t.data_move(y[start], ub, 0, 1, tile // 8, 0, 0)
    t.BuildCCE("double", inputs=[x, factor], outputs=y)
    return t


def mistakes(t: tik.Tik, ub: tik.Tensor) -> None:
    """Never run. A strict check fails if one of these is no longer an error."""
    t.vec_add(64, ub, ub, 1.0, 1, 8, 8, 8)  # type: ignore[arg-type]
    t.vec_dup(64, ub, 0.0, 1)  # type: ignore[call-arg]
    t.vec_addd()  # type: ignore[attr-defined]


def main() -> list[float]:
    feed = {"x": np.arange(256, dtype=np.float32), "factor": 2.0}
    (doubled,) = double(256).tikdb.start_debug(feed)
    return [float(value) for value in doubled]
