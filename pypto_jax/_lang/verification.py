"""PyPTO's verifier: golden data for a call, and tensors saved as it runs."""

from __future__ import annotations

import pathlib
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._call import checking
from .._call.signatures import Signature
from .._call.sources import Mutable, Source
from .._tuning.comparison import as_numpy, compared, mismatch_of
from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError
from ..tracing.ir.program import Store, accesses
from .printing import on_host, when
from .signatures import public
from .state import state
from .symbolic import SymInt
from .tensor import Tensor


@public
def pass_verify_save(tensor: Tensor, fname: str, cond: SymInt = 1, **kwargs: Any) -> None:
    """With `enable_pass_verify`, save the tensor's valid part each time the run gets here.

    A keyword's value replaces `$keyword` in `fname`, or else is added to it after a `_`.
    """
    if (folder := state.ambient.saves_to) is None:
        return
    template = string.Template(fname.removesuffix(".npy"))

    def save(data: np.ndarray, *values: Any) -> None:
        given = dict(zip(kwargs, map(str, values), strict=True))
        rest = (value for key, value in given.items() if key not in template.get_identifiers())
        name = re.sub(r"[/\\:]", "_", "_".join([template.safe_substitute(given), *rest]))
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        # The format has no bfloat16 or 8-bit floats.
        is_numpys = data.dtype.type.__module__ == "numpy"
        np.save(pathlib.Path(folder, f"{name}.npy"), data if is_numpys else data.astype(np.float32))

    with when(cond) as may_run:
        if may_run:
            on_host(save, [tensor, *kwargs.values()])


@public
def set_verify_golden_data(in_out_tensors: Any = None, goldens: Any = None) -> None:
    """With `enable_pass_verify`, the next call's tensors must end up as `goldens`, or it raises.

    There is one for each tensor argument, and None for one that is not compared.
    """
    if not isinstance(goldens, list | tuple | None):
        raise KernelTypeError(
            "`goldens` must be a list.", "Give an entry for each tensor argument."
        )
    state.goldens = None if goldens is None else tuple(goldens)


def require_verifiable(name: str, goldens: Sequence[Any], sources: Sequence[Source]) -> None:
    if not checking.can_check(sources):
        raise KernelError(
            "Golden data needs real results, but JAX is tracing.",
            "Verify a call outside jax.jit, grad and vmap.",
        )
    if len(goldens) != len(names := [s.name for s in sources if not s.is_captured]):
        raise KernelValueError(
            f"There are {len(goldens)} goldens, but {name} has the tensors {', '.join(names)}.",
            "Give an entry for each, and None for one that is not compared.",
        )


def verify(
    signature: Signature,
    sources: Sequence[Source],
    result: Any,
    goldens: Sequence[Any],
    tolerances: Sequence[float],
) -> None:
    """After the call that gave `result`."""
    program, leaves = signature.program, signature.tree.flatten_up_to(result)
    writers = {
        s.window.buffer: s.site.where for s in accesses(program.body) if isinstance(s, Store)
    }
    for slot, source, golden in zip(signature.slots, sources, goldens, strict=False):
        if golden is None:
            continue
        value = (
            leaves[signature.leaves.index(slot)] if slot in signature.leaves else source.original
        )
        got = as_numpy(value[...] if isinstance(source, Mutable) else value)
        expected, name = as_numpy(golden), f"`{source.name}`"
        if expected.shape != got.shape:
            problem = f"{name} has shape {list(got.shape)}, not {list(expected.shape)}."
        elif (comparison := compared(got, expected, *tolerances))[0].any():
            problem = mismatch_of(name, got, expected, *comparison).text
        else:
            continue
        raise KernelError(
            f"{program.name} does not match its golden data. {problem}",
            "pypto_jax.testing.assert_intermediates finds the first line that goes wrong.",
            writers.get(slot.buffer),
        )
