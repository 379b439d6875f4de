"""An ordinary author's file, which test_types.py runs and gives to mypy."""

from typing import Annotated, assert_type

import numpy as np

import pypto_jax as pypto

Rows = Annotated[pypto.Tensor, [pypto.DYNAMIC, 8], pypto.DT_FP32]


def centred(tile: pypto.Tensor) -> pypto.Tensor:
    return tile - tile.amax(-1, keepdim=True)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
def softmax(x: Rows, out: Rows, scale: float = 1.0) -> None:
    pypto.set_vec_tile_shapes(4, 8)
    for row in pypto.loop(0, x.shape[0], 4):
        weights = pypto.exp(centred(x[row : row + 4] * scale))
        if row + 4 >= x.shape[0] and row % 4 == 0:
            weights[:] = weights.clone()
        pypto.assemble(weights / pypto.sum(weights, -1, keepdim=True), [row, 0], out)


@pypto.jit
def step(y: pypto.Tensor, x: pypto.Tensor, alpha: float) -> None:
    pypto.set_vec_tile_shapes(8, 8)
    change = pypto.tensor([6, 8], pypto.DT_FP32)
    change.move(pypto.where(x > 0, x**2, 1.0 - x))
    y.axpy_(assert_type(change.sqrt(), pypto.Tensor), alpha)


def mistakes(x: pypto.Tensor) -> None:
    """Under --strict, an `ignore` that hides nothing is an error too."""
    pypto.expp(x)  # type: ignore[attr-defined]
    x.expp()  # type: ignore[attr-defined]
    x.amax(axis=0)  # type: ignore[call-arg]
    pypto.cast(x, "float32")  # type: ignore[arg-type]


def main() -> list[float]:
    x = np.zeros((6, 8), np.float32)
    out = np.empty_like(x)
    softmax(x, out)
    assert not assert_type(softmax.findings(x, out), tuple[pypto.Finding, ...])
    step.with_settings(donate=False).check(out, x, 2.0)
    return [float(value) for value in out.flat]
