"""The Plan: how a Program runs on one platform, as facts and as the text of `explain`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..tracing.ir.errors import Location
from ..tracing.ir.program import REGISTER, TEMPORARY, Buffer, Program, Site
from ..tracing.passes.optimise import Note

Run = Callable[..., tuple[Any, ...]]
Shape = tuple[int, ...]
Sizes = tuple[int, ...]  # The values of a Program's free sizes.
Allocate = Callable[[Shape, np.dtype], Any]

XLA = "XLA"
NATIVE = "compiled by LLVM"
NOT_NATIVE = "not native"
FORWARDED = "forwarded away"
_IMPLICIT = (TEMPORARY, REGISTER)


class Unsupported(Exception):
    """A form cannot express a Program. The plan reports why, and tries the next form."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.reason, self.site = reason, site

    def __str__(self) -> str:
        return self.reason + (f" ({self.site.where})" if self.site else "")


@contextlib.contextmanager
def blamed_on(site: Site | None) -> Iterator[None]:
    """Give a refusal this site, unless it has one."""
    try:
        yield
    except Unsupported as refusal:
        refusal.site = refusal.site or site
        raise


def aliases(program: Program) -> dict[int, int]:
    """For each parameter that is updated in place, its position among the outputs."""
    outputs = program.outputs
    return {k: outputs.index(b) for k, b in enumerate(program.parameters) if b in outputs}


class OnHost(Protocol):
    """A run on NumPy's or torch's own memory. `copies` says why some parameters are copied."""

    @property
    def copies(self) -> Mapping[int, str]: ...

    def __call__(self, arrays: Sequence[Any], empty: Allocate, /) -> list[Any] | None:
        """The outputs, or None if the arrays' memory cannot be trusted."""


class Placement(NamedTuple):
    """Where a buffer lives, and the block of it that one grid step sees."""

    buffer: Buffer
    space: str
    block: Shape | None = None


class Launch(NamedTuple):
    """One Pallas kernel, or several `parts` that a loop or branch on the host launches.

    Buffers other than the operands are in the memory `scratch`. `notes` and `facts` are whatever
    else `explain` should say. `on_host(arrays, keeps)` gives the run for NumPy arrays that lie as
    those do, and that with `keeps` must not change.
    """

    backend: str
    run: Run
    grid: Shape
    block: Shape
    block_reason: str
    buffers: tuple[Placement, ...]
    scratch: str
    parts: tuple[Launch, ...] = ()
    notes: tuple[Note, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    on_host: Callable[..., OnHost] | None = None

    @property
    def kernels(self) -> tuple[Launch, ...]:
        return self.parts or (self,)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`run` maps the arrays of a Program's parameters to those of its outputs.

    `grid` and `block` are those of the first of the `launches`.
    """

    name: str
    platform: str
    path: str
    backend: str
    run: Run = field(repr=False)
    grid: Shape = ()
    tile: Shape = ()
    block: Shape = ()
    block_reason: str = ""
    buffers: tuple[Placement, ...] = ()
    aliased: tuple[str, ...] = ()
    launches: tuple[Launch, ...] = field(default=(), repr=False)
    notes: tuple[Note, ...] = ()
    as_xla: tuple[Note, ...] = ()  # The lines that run outside Pallas, each with the reason.
    facts: tuple[tuple[str, str], ...] = ()
    on_host: Callable[..., OnHost] | None = field(default=None, repr=False)

    def at(self, sizes: Sizes) -> Self:
        """The plan of a Program with free sizes, for these values of them."""
        on_host = self.on_host and functools.partial(self.on_host, sizes=sizes)
        return replace(self, run=functools.partial(self.run, sizes=sizes), on_host=on_host)

    def with_facts(self, *facts: tuple[str, str]) -> Self:
        return replace(self, facts=(*self.facts, *facts))

    @property
    def why_not_native(self) -> str | None:
        return dict(self.facts).get(NOT_NATIVE)

    @property
    def is_pallas(self) -> bool:
        """Whether every line runs inside a Pallas kernel."""
        return self.backend not in (XLA, NATIVE) and not self.as_xla

    def __str__(self) -> str:
        block = str(self.block) if self.block else "whole arrays"
        lines = [f"{self.name} on {self.platform}: {self.path} ({self.backend})"]
        lines += _table(
            [
                ("TileShape", str(self.tile) if self.tile else "not set"),
                ("block", f"{block}: {self.block_reason}" if self.block_reason else block),
                ("grid", str(self.grid) if self.grid else "one step"),
                ("aliased", ", ".join(self.aliased) or "nothing"),
                *self.facts,
            ]
        )
        for number, launch in enumerate(self.launches[1:], 2):
            where = f"grid {launch.grid}, block {launch.block}"
            lines.append(f"  kernel {number} ({launch.backend}): {where}: {launch.block_reason}")
            lines += [f"  {row}" for row in _table(launch.facts)]
        # PyPTO makes a buffer for every intermediate tensor, and most of them vanish.
        gone = [p for p in self.buffers if p.space == FORWARDED and p.buffer.scope in _IMPLICIT]
        lines += ["buffers", *_table(_row(p) for p in self.buffers if p not in gone)]
        lines += [f"  and {len(gone)} temporaries, {FORWARDED}"] * bool(gone)
        for title, notes in (("notes", self.notes), ("plain XLA", self.as_xla)):
            if notes:
                lines += [title, *_grouped(notes)]
        return "\n".join(lines)


def _row(placement: Placement) -> tuple[str, ...]:
    buffer, space, block = placement
    kind = f"{buffer.dtype.name}{list(buffer.shape)}"
    return (
        buffer.name or "(unnamed)",
        kind,
        buffer.scope.name,
        space + (f", block {block}" if block else ""),
    )


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _grouped(notes: Sequence[Note]) -> list[str]:
    places: dict[str, dict[Location, None]] = {}
    for where, text in notes:
        places.setdefault(text, {})[where] = None
    lines = []
    for text, wheres in places.items():
        lines += [f"  {text}", *(f"    {where}  {where.text}".rstrip() for where in wheres)]
    return lines
