"""Record a kernel once for all sizes: a recording serves each call that passes its guards."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, Location, is_users
from ..tracing.ir.scalars import Apply, Atom, Index, IndexExpr
from ..tracing.passes.specialise import Specialiser
from ..tracing.record.sizes import Freedom, Sizes
from .signatures import Arguments, Settings, Signature, record

MAX_TEMPLATES = 128


class Template:
    """One recording, and the sizes that it holds for."""

    def __init__(self, signature: Signature, sizes: Sizes) -> None:
        self.sizes, self._settled = sizes, sizes.settled()
        lengths = {index: guard.number for index, guard in sizes.guards.items()}
        specialiser = Specialiser(self._settled | _equal_sizes(self._settled), lengths)
        program, facts = specialiser.program(signature.recorded), tuple(self._facts())
        self.signature = signature.specialised(
            specialiser, recorded=program, facts=facts, assumed=sizes
        )

    def _facts(self) -> Iterator[tuple[str, str]]:
        guards = self.sizes.guards.items()
        for value, number in self.sizes.given.items():
            own = [(index, guard) for index, guard in guards if value in scalars.values_in(index)]
            if value not in self._settled:
                lines = ", ".join(dict.fromkeys(str(guard.where) for _, guard in own))
                yield (
                    value.name,
                    "free" + f", while it gives the same result at {lines}" * bool(own),
                )
            elif where := next((g.where for index, g in own if value in index.terms), None):
                yield value.name, f"fixed at {number} by {where}  {where.text}".rstrip()
            else:
                yield value.name, f"fixed at {number}, which is too large to be free"


def _equal_sizes(settled: Mapping[Atom, int]) -> dict[Atom, Index]:
    """One size to stand for all that the guards make equal, so that proofs may span arrays."""
    found: dict[Atom, Index] = {}
    for atom, number in settled.items():
        if isinstance(atom, Apply) and (atom.op, number) == ("eq0", 1):
            gap = scalars.substitute(scalars.substitute(atom.args[0], found), settled)
            if isinstance(gap, IndexExpr) and len(values := scalars.values_in(gap)) == 2:
                first, second = values
                if gap.terms.keys() == {*values} and not gap.const and not sum(gap.terms.values()):
                    same = {second: scalars.symbol(first)}
                    found = {size: scalars.substitute(x, same) for size, x in found.items()} | same
    return found


class Templates:
    """The recordings of calls that differ only in their sizes."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self._recorded: list[Template] = []
        self._freedom, self._failures = Freedom.FULL, 0
        self.obstacle: Location | None = None  # Where recording with free sizes last failed.

    @property
    def is_hopeless(self) -> bool:
        """One failure may be that size's own, as an empty batch's is."""
        return self._failures > 1 and not self._recorded

    def find(self, arguments: Arguments) -> Signature | None:
        """A recording that holds for these numbers."""
        for template in list(self._recorded):
            if (given := template.sizes.match(arguments.numbers)) is not None:
                if template.signature.guards.hold():
                    return template.signature.at(given)
                if template.signature.guards.holds_arrays:
                    self._recorded = [other for other in self._recorded if other is not template]
        return None

    def record(self, arguments: Arguments) -> Signature | None:
        """A new one, unless the body must be given all its sizes as numbers."""
        for freedom in (each for each in Freedom if self._freedom <= each < Freedom.NONE):
            sizes = Sizes(freedom)
            try:
                template = Template(record(self._name, arguments, sizes, self._settings), sizes)
            except Exception as error:
                # If the program is at fault, it fails again with fixed sizes, and says them.
                self.obstacle = _line_of(error)
                continue
            self._recorded, self._freedom = [template, *self._recorded][:MAX_TEMPLATES], freedom
            return template.signature.at(sizes.given)
        return None

    def note_fixed(self) -> None:
        """A call that could not be recorded with free sizes was valid after all."""
        self._failures += 1


def _line_of(error: Exception) -> Location | None:
    if isinstance(error, KernelError):
        return error.where
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0])]
    return Location(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
