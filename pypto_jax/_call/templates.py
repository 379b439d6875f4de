"""Record a kernel once for all sizes, and run one piece of machine code at each of them."""

from __future__ import annotations

import functools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from ..kernels.cpu.generate import Pattern
from ..kernels.cpu.native import MemoryRun, NativeCode, Strides, pattern_of
from ..kernels.plan import Plan
from ..kernels.processor import this_processor
from ..kernels.report import NATIVE, Unsupported
from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, Location, is_users
from ..tracing.ir.program import Load, Program, Store, walk
from ..tracing.ir.scalars import Value
from ..tracing.passes.optimise import STEPS, optimise
from ..tracing.passes.specialise import Specialiser
from ..tracing.record.sizes import Freedom, Sizes
from .compiled import Compiled, Use
from .signatures import Arguments, Settings, Signature, record
from .sources import Source

# A size that has run this long has paid for a compilation of its own.
SECONDS_TO_EARN = 0.5
MAX_TEMPLATES = 128

Numbers = Mapping[Value, int]


class _WithFreeSizes(Compiled):
    """It runs only as native code, at the numbers that a Sized gives."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, STEPS, "native")
        self.code = functools.cache(self._code)
        self.first_at: Callable[[tuple[int, ...]], dict[int, Sized]]
        self.first_at = functools.lru_cache(MAX_TEMPLATES)(lambda _: {})

    @functools.cached_property
    def _looped(self) -> Program:
        return optimise(self.program, frozenset({"forward"}), differentiable=True).tiled

    def _code(self, pattern: Pattern) -> NativeCode | str:
        """Or why there is none."""
        if self.twin is not self:
            assert isinstance(self.twin, _WithFreeSizes)
            return self.twin.code(pattern)
        try:
            with self._own_faults(lambda error: not isinstance(error, Unsupported)):
                processor = this_processor()
                return processor.refusal or NativeCode(self._looped, processor, pattern)
        except Unsupported as refusal:
            return refusal.reason


class Sized(Compiled):
    """A template's machine code at one set of sizes. Its own Program has no body."""

    def __init__(self, outline: Program, free: _WithFreeSizes, numbers: Sequence[int]) -> None:
        super().__init__(outline, STEPS, "native")
        self._free, self._numbers = free, numbers
        assert isinstance(free.twin, _WithFreeSizes)
        self.twin = free.twin.first_at(tuple(numbers)).setdefault(0, self)
        self.seconds = 0.0  # For how long it has run.
        self._latest: float | None = None

    def run(self, sources: Sequence[Source], deliver: Callable[..., Any], use: Use) -> Any:
        start = time.perf_counter()
        result = super().run(sources, lambda outputs: deliver(jax.block_until_ready(outputs)), use)
        # The first call also compiles.
        self._latest = 0 if self._latest is None else time.perf_counter() - start
        self.seconds += self._latest
        return result

    def until_earned(self, shortcut: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
        """A shortcut that counts each call as long as the latest, and ends when that is enough."""
        seconds = self._latest

        def counted(values: Any) -> Any:
            self.seconds += seconds or 0
            return shortcut(values) if self.seconds < SECONDS_TO_EARN else NotImplemented

        return counted if seconds else None

    def _plan(self, platform: str, **options: Any) -> Plan:
        code = self._free.code(())
        assert platform == "cpu" and isinstance(code, NativeCode)
        launch = code.launch(self._numbers)
        return Plan(
            name=self.program.name,
            platform=platform,
            path="native loops",
            backend=NATIVE,
            run=launch.run,
            launches=(launch,),
        )

    def _strided_run(self, strides: Strides) -> MemoryRun | None:
        code = self._free.code(pattern_of(strides))
        return code.on_memory(self._numbers, strides) if isinstance(code, NativeCode) else None


class Template:
    """One recording, and the sizes that it holds for."""

    def __init__(self, signature: Signature, sizes: Sizes) -> None:
        self.sizes, self._settled = sizes, sizes.settled()
        lengths = {index: guard.number for index, guard in sizes.guards.items()}
        specialiser = Specialiser(self._settled, lengths)
        self._free = _WithFreeSizes(specialiser.program(signature.compiled.program))
        self._signature = signature.specialised(specialiser, self._free)
        moves = [s.window for s in walk(self._free.program.body) if isinstance(s, Load | Store)]
        shapes = [*(window.frame for window in moves), *(w.buffer.shape for w in moves)]
        self._lengths = {n for shape in shapes for n in shape if not isinstance(n, int)}

    def fixed(self, numbers: Numbers, settings: Settings) -> Signature:
        specialiser = Specialiser(numbers)
        program = self._free.program
        program = specialiser.program(program) if program.sizes else program
        return self._signature.specialised(specialiser, settings.compiled(program))

    def refusal(self, numbers: Numbers) -> str | None:
        """Why these sizes need a compilation of their own, if they do."""
        if not self._free.program.sizes:
            return "no size is free"
        if not all(scalars.substitute(length, numbers) for length in self._lengths):
            return "an array is empty"
        code = self._free.code(())
        return code if isinstance(code, str) else None

    def sized(self, numbers: Numbers) -> Signature:
        specialiser, program = Specialiser(numbers), self._free.program
        given = [numbers[value] for value in program.sizes]
        sized = Sized(specialiser.outline(program), self._free, given)
        return self._signature.specialised(specialiser, sized)

    @functools.cached_property
    def facts(self) -> tuple[tuple[str, str], ...]:
        return tuple(self._facts())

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


class Templates:
    """The recordings of calls that differ only in their sizes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._recorded: list[Template] = []
        self._freedom, self._failures = Freedom.FULL, 0
        self.obstacle: Location | None = None  # Where recording with free sizes last failed.

    @property
    def is_hopeless(self) -> bool:
        """One failure may be that size's own, as an empty batch's is."""
        return self._failures > 1 and not self._recorded

    def find(self, arguments: Arguments, numbers: Sequence[int]) -> tuple[Template, Numbers] | None:
        """A recording that holds for these numbers, unless the body must be given them all."""
        for template in self._recorded:
            if (given := template.sizes.match(numbers)) is not None:
                return template, given
        for freedom in (each for each in Freedom if self._freedom <= each < Freedom.NONE):
            sizes = Sizes(freedom, is_retry=freedom > self._freedom)
            try:
                template = Template(record(self._name, arguments, sizes, _WithFreeSizes), sizes)
            except Exception as error:
                # If the program is at fault, it fails again with fixed sizes, and says them.
                self.obstacle = _line_of(error)
                continue
            self._recorded, self._freedom = [template, *self._recorded][:MAX_TEMPLATES], freedom
            return template, sizes.given
        return None

    def note_fixed(self) -> None:
        """A call that could not be recorded with free sizes was valid after all."""
        self._failures += 1


def _line_of(error: Exception) -> Location | None:
    if isinstance(error, KernelError):
        return error.where
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0])]
    return Location(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
