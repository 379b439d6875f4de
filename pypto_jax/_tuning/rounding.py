"""Run a call once for each line that rounds to 16 bits. See `tracing/checks/rounding.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._call.checking import Checked
from .._call.signatures import Signature
from .._call.sources import Source, source_of
from .._pictures.display import DrawnRoundingErrors
from .._pictures.roundings import RoundedLine, RoundingErrors
from ..tracing.checks import rounding
from ..tracing.checks.findings import Finding
from ..tracing.checks.instrument import Checks
from ..tracing.ir.errors import Location


def rounding_errors(
    signature: Signature, sources: Sequence[Source], checks: Checks, skipped: Location | None
) -> RoundingErrors:
    narrow = replace(signature, settings=replace(signature.settings, fp32=False)).program
    program, lines = rounding.selectively_rounded(narrow, skipped)
    if not lines:
        return DrawnRoundingErrors(program.name, 0.0, (), ())
    checked = Checked(program, program.parameters, checks, signature.settings.cpu)

    def run(line: int) -> tuple[tuple[Finding, ...], list[np.ndarray]]:
        given = [*signature.supplied(sources), source_of("line", np.array(line, np.int32))]
        return checked.run(given, lambda seen, got: (seen.findings, list(map(np.array, got))))

    findings, exact = run(rounding.NO_LINE)

    def error_with(line: int) -> float:
        return max(map(_relative_error, run(line)[1], exact), default=0.0)

    errors = np.array([error_with(k) for k in range(1, len(lines) + 1)])
    # Independent errors add in squares.
    weights = np.isinf(errors) if np.isinf(errors).any() else errors**2
    shares = weights / (weights.sum() or 1)
    ranked = sorted(map(RoundedLine, lines, errors.tolist(), shares.tolist()), key=lambda x: -x[1])
    lost = tuple(finding for finding in findings if finding.kind in rounding.KINDS)
    return DrawnRoundingErrors(program.name, error_with(rounding.EVERY_LINE), tuple(ranked), lost)


def _relative_error(got: np.ndarray, exact: np.ndarray) -> float:
    got, exact = got.astype(np.float64), exact.astype(np.float64)
    got, exact = got[np.isfinite(exact)], exact[np.isfinite(exact)]
    if not np.isfinite(got).all():
        return np.inf
    return float(np.linalg.norm(got - exact) / (np.linalg.norm(exact) or 1))
