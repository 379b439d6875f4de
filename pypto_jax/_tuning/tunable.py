"""The methods of a kernel that say how fast it will be, and choose its tiles."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._ascend.estimate import Estimate, caveat_for, place
from .._ascend.fits import misfits_of
from .._ascend.occupancy import Occupancy
from .._ascend.rates import DEFAULT_CHIP, rates_of
from .._ascend.timing.advice import Model
from .._ascend.timing.groups import Tiling
from .._ascend.timing.search import TileSearch
from .._ascend.timing.tasks import PyptoModel
from .._call.kernel import Dispatcher
from .._call.signatures import Signature
from .._call.sources import Fresh, Mutable, Source, is_traced, source_of
from .._pictures.display import DrawnEstimate
from ..tracing.analysis.integers import is_readable
from ..tracing.ir.errors import (
    KernelError,
    KernelTypeError,
    KernelValueError,
    Location,
    api_boundary,
)
from ..tracing.ir.program import Buffer, Program
from .candidates import Candidate, Tuning
from .trials import ROUNDS, Described, Runner, computation, require_comparable

MAX_CANDIDATES = 1024
# A search's work, in units of `PyptoModel.effort`, and how many of its tilings are listed.
SEARCH_EFFORT, MAX_STEPS, MIN_STEPS, SWEEPS, MAX_LISTED = 60_000, 100, 6, 2, 6
NOISE = 0.1  # Of a timing here.
# Made-up data is run only if it is no larger than this, and the chip would take no longer.
MAX_MADE_UP_BYTES, MAX_MADE_UP_MICROSECONDS = 2**28, 2000
# The groups of options that may change a kernel's speed, and those of their keys that do not.
_TUNING_GROUPS = ("runtime", "pass", "codegen", "operation", "loop")
_HARMLESS_KEYS = ("run_mode", "start", "stop", "step", "name", "idx", "idx_name", "parallel")
_TOO_LARGE = "was not compared. Pass real arrays, or smaller shapes."
_NO_REFERENCE = "others disagree with it. Give the call values that are known to be right."


class Tunable(Dispatcher):
    _presets: Mapping[str, Any] = {}  # What `tune` chose for parameters that a call leaves out.

    def _declared(self, program: Program) -> list[Occupancy]:
        """The on-chip memories in which the kernel declares tensors."""
        return []

    def _model(self, program: Program, data: Mapping[Buffer, np.ndarray]) -> Model:
        return PyptoModel(program, data)

    def _options(self, signature: Signature) -> Mapping[tuple[str, str], Location]:
        """Where each of the compiler's options was set for this call, by its group and key."""
        return {}

    def _parameters(self) -> tuple[list[str], list[str] | None]:
        """The names that have a position, and the others, or None if any will do."""
        raise NotImplementedError

    def _retiled(self, tiling: Tiling) -> Self:
        raise NotImplementedError

    def _preset(self, values: Mapping[str, Any]) -> Self:
        other = self._copy_with(self._settings)
        other._presets = {**self._presets, **values}
        return other

    def _with_presets(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not self._presets:
            return kwargs
        given = self._parameters()[0][: len(args)]
        return {name: value for name, value in self._presets.items() if name not in given} | kwargs

    def _described(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Signature, list[Source]]:
        call, arguments = self._bind(args, kwargs), []
        for each in call.arguments:
            source = source_of(each.name, each.value)
            if isinstance(source, Fresh):
                source = Described(source.name, source.original, source.array)
            arguments.append(each._replace(value=source))
        return self._prepare(call._replace(arguments=arguments), abstract=True, to_read=True)

    def _estimate(self, signature: Signature, sources: Sequence[Source], chip: str) -> Estimate:
        rates, program = rates_of(chip), signature.program
        misfits = misfits_of(program, self._declared(program), rates.chip)
        model = self._model(program, integers_of(signature, sources))
        given = self._options(signature)
        ignored = [
            key for group, key in given if group in _TUNING_GROUPS and key not in _HARMLESS_KEYS
        ]
        caveat = caveat_for(program, not isinstance(model, PyptoModel))
        return DrawnEstimate(program.name, model, rates, misfits, sorted({*ignored}), caveat)

    @api_boundary
    def estimate(self, *args: Any, chip: str = DEFAULT_CHIP, **kwargs: Any) -> Estimate:
        """How long this call would take on an Atlas A2 or A3, what bounds it, and what to change.

        Nothing runs, so ShapeDtypeStructs will do, except for integers that decide lengths.
        """
        rates_of(chip)
        return self._estimate(*self._described(args, kwargs), chip)

    @api_boundary
    def tune(
        self,
        *args: Any,
        over: Mapping[str, Iterable[Any]] | None = None,
        chip: str | None = None,
        **kwargs: Any,
    ) -> Tuning:
        """Rank forms of this call: by their estimate on `chip`, or else by their time here.

        `over` gives values to try for the kernel's own parameters. Without it, the tile shapes
        are searched, and the lines to paste are printed. No argument changes.
        """
        if chip is not None:
            rates_of(chip)
        written = _Trial(Candidate({}, {}, self), args, kwargs)
        trials = _retilings(written, chip or DEFAULT_CHIP) if over is None else _grid(written, over)
        tuning = _Ranking(written, chip).ranked(trials)
        if over is None:
            print(_summary(tuning, chip))
        return tuning


def _summary(tuning: Tuning, chip: str | None) -> str:
    best, written = tuning[0], next(each for each in tuning if not each.lines)
    if best.reason is not None:
        return str(tuning)
    is_noise = not chip and (best.microseconds or 0) > (1 - NOISE) * (
        written.microseconds or math.inf
    )
    return "No better tile shapes." if best is written or is_noise else tuning.to_paste


def integers_of(signature: Signature, sources: Sequence[Source]) -> dict[Buffer, np.ndarray]:
    """The arguments from which lengths and places may be read."""
    found: dict[Buffer, np.ndarray] = {}
    for buffer, k in zip(signature.inputs, signature.parameters, strict=True):
        source = sources[k]
        if is_readable(buffer) and not isinstance(source, Described | Fresh):
            data = source.array[...] if isinstance(source, Mutable) else source.array
            found |= {} if is_traced(data) else {buffer: np.array(data).reshape(buffer.shape)}
    return found


class _Trial(NamedTuple):
    """A candidate, and the arguments to call its kernel with."""

    candidate: Candidate
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def recorded(self) -> tuple[Signature, list[Source]]:
        return self.candidate.kernel._described(self.args, self.kwargs)


def _progress(what: str, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(total=total, desc=what, leave=False, unit="")


def _grid(written: _Trial, over: Mapping[str, Iterable[Any]]) -> list[_Trial]:
    kernel: Tunable = written.candidate.kernel
    positional, named = kernel._parameters()
    example = 'Pass a dict such as over={"tile": [32, 64, 128]}.'
    if not isinstance(over, Mapping) or not over:
        raise KernelTypeError(f"`over` must give parameters some values, not {over!r}.", example)
    options = {}
    for name, values in over.items():
        if named is not None and name not in (*positional, *named):
            known = ", ".join((*positional, *named))
            raise KernelValueError(f"{kernel.name} has no parameter {name!r}.", f"It has {known}.")
        is_listed = isinstance(values, Iterable) and not isinstance(values, str)
        options[name] = list(itertools.islice(values, MAX_CANDIDATES + 1)) if is_listed else []
        if not options[name]:
            raise KernelValueError(f"`over` lists no values for {name!r}.", example)
    if math.prod(map(len, options.values())) > MAX_CANDIDATES:
        raise KernelValueError(
            f"`over` makes more than {MAX_CANDIDATES} candidates.", "Tune fewer values at a time."
        )
    trials = []
    for values in itertools.product(*options.values()):
        chosen = dict(zip(options, values, strict=True))
        names = [*positional, *[""] * len(written.args)]
        args = tuple(chosen.get(name, x) for name, x in zip(names, written.args, strict=False))
        kwargs = {name: value for name, value in written.kwargs.items() if name not in chosen}
        trials.append(_Trial(Candidate(chosen, {}, kernel._preset(chosen)), args, kwargs))
    return trials


def _retilings(written: _Trial, chip: str) -> list[_Trial]:
    kernel, (signature, sources) = written.candidate.kernel, written.recorded()
    model = kernel._model(signature.program, integers_of(signature, sources))
    search = TileSearch(model, rates_of(chip)) if isinstance(model, PyptoModel) else None
    if search is None or not search.ops:
        raise KernelValueError(
            f"{kernel.name} sets no tile shape, so there is none to search.",
            "Name its own parameters in `over`, or in PyPTO call pypto.set_vec_tile_shapes or "
            "pypto.set_cube_tile_shapes.",
        )
    moves = search.moves() * SWEEPS
    steps = min(max(SEARCH_EFFORT // model.effort // len(moves), MIN_STEPS), MAX_STEPS)
    best: Tiling = {}
    with _progress(f"Searching {kernel.name}'s tiles", steps * len(moves)) as bar:
        for move in moves:
            best = search.improve(move, best, steps, bar.update)
    trials = []
    for tiling in search.shortlist(best, MAX_LISTED):
        lines = {line.where: line.spelt(sizes) for line, sizes in sorted(tiling.items())}
        trials.append(written._replace(candidate=Candidate({}, lines, kernel._retiled(tiling))))
    return [written, *trials]


def _brief(error: Exception) -> str:
    if isinstance(error, KernelError):
        return f"{error.cause} ({place(error.where)})"
    return f"{type(error).__name__}: {str(error).strip()[:200]}"


class _Ranking:
    """The call as it was given has the right values. If that fails, all others must agree."""

    def __init__(self, written: _Trial, chip: str | None) -> None:
        self._written, self._chip, self._runner = written, chip, Runner()

    def ranked(self, trials: Sequence[_Trial]) -> Tuning:
        name, rounds = self._written.candidate.kernel.name, 0 if self._chip else ROUNDS
        found, calls = [], {}
        with _progress(f"Tuning {name}", len(trials) * (2 + rounds)) as bar:
            for k, trial in enumerate(trials):
                found.append(trial.candidate)
                with self._noting_failure(found, k):
                    calls[k] = trial.recorded()
                if k in calls and self._chip:
                    found[k] = self._estimated(trial.candidate, *calls[k])
                bar.update()
            calls = {k: call for k, call in calls.items() if found[k].reason is None}
            self._compare(found, calls, bar)
            for _, (k, call) in itertools.product(range(rounds), calls.items()):
                if found[k].reason is None:
                    time = 1e6 * self._runner.seconds(*call)
                    found[k] = replace(
                        found[k], microseconds=min(time, found[k].microseconds or time)
                    )
                bar.update()
        measure = f"estimated on {self._chip}" if self._chip else "timed on this machine"
        found.sort(key=lambda each: (each.reason is not None, each.microseconds or math.inf))
        return Tuning(name, measure, tuple(found))

    @contextlib.contextmanager
    def _noting_failure(self, found: list[Candidate], k: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The kernel's body is the user's code.
            found[k] = replace(found[k], reason=f"fails. {_brief(error)}")

    def _estimated(
        self, candidate: Candidate, signature: Signature, sources: list[Source]
    ) -> Candidate:
        estimate, reason = candidate.kernel._estimate(signature, sources, self._chip), None
        for misfit in estimate.misfits[:1]:
            reason = f"does not fit. {misfit.cause} ({place(misfit.where)})"
        return replace(
            candidate, microseconds=estimate.microseconds, reason=reason, estimate=estimate
        )

    def _compare(
        self, found: list[Candidate], calls: Mapping[int, tuple[Signature, list[Source]]], bar: Any
    ) -> None:
        first = []
        with contextlib.suppress(Exception):  # A parameter in `over` may have no default.
            first.append(self._written.recorded())
        keys = {k: computation(*call) for k, call in calls.items()}
        trusted = {computation(*call) for call in first}
        if self._chip and calls:
            if len({*keys.values(), *trusted}) == 1:
                return
            sources = next(iter(calls.values()))[1]
            made_up = sum(
                math.prod(s.shape) * s.dtype.itemsize for s in sources if isinstance(s, Described)
            )
            is_long = min(found[k].microseconds or 0 for k in calls) > MAX_MADE_UP_MICROSECONDS
            if made_up > MAX_MADE_UP_BYTES or (made_up and is_long):
                for k in (k for k in calls if keys[k] not in trusted):
                    found[k] = replace(found[k], reason=_TOO_LARGE)
                return
        for call in calls.values():
            require_comparable(*call)
        has_reference = False
        for call in first if calls else ():
            with contextlib.suppress(KernelError):
                has_reference = self._runner.mismatch(*call) is None
        disagree = False
        for k, call in calls.items():
            with self._noting_failure(found, k):
                if mismatch := self._runner.mismatch(*call):
                    found[k] = replace(found[k], reason=f"gives other values: {mismatch}.")
                    disagree = True
            bar.update()
        for k in calls if disagree and not has_reference else ():
            found[k] = replace(found[k], reason=found[k].reason or _NO_REFERENCE)
