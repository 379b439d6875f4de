"""Draw the source, with what each line did and the path that it took."""

from __future__ import annotations

import linecache
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..kernels.report import NATIVE, Plan
from ..tracing.analysis.traffic import Traffic
from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Declare, Program, walk
from .markup import Markup, amount, prose, shortened, tag

MAX_LINES = 300
# Lines that recorded nothing are shown between two that did, if there are no more than this.
MAX_GAP = 6


def pin(number: int, finding: Finding) -> Markup:
    return tag("span", number, class_="pin " + ("error" if finding.is_error else "warning"))


def listing(
    program: Program, traffic: Traffic, plan: Plan, findings: Sequence[tuple[int, Finding]]
) -> Iterator[Markup]:
    pins: dict[Location, list[Markup]] = defaultdict(list)
    for number, finding in findings:
        for where in dict.fromkeys(filter(None, (finding.where, finding.other))):
            pins[where].append(pin(number, finding))
    notes: dict[Location, list[str]] = defaultdict(list)
    # A reason for plain XLA is spelled out at its first line, and is hover text at the others.
    first_lines = {note.text: note for note in sorted(plan.as_xla, reverse=True)}
    for where, text in (*plan.notes, *first_lines.values()):
        notes[where].append(text.replace(os.path.dirname(where.file) + os.sep, ""))
    outside = dict(plan.as_xla)
    working = {access.statement.site.where for access in traffic.accesses}
    # A fresh output is declared at the caller's line, which is no part of the kernel.
    own = (
        s
        for s in walk(program.body)
        if not isinstance(s, Declare) or s.buffer not in program.outputs
    )
    recorded = dict.fromkeys(statement.site.where for statement in own)
    # The lines of findings are kept, however long the program is.
    wanted = list(dict.fromkeys([*pins, *recorded]))
    files: dict[str, list[int]] = {where.file: [] for where in (*recorded, *pins)}
    for where in wanted[:MAX_LINES]:
        files[where.file].append(where.line)

    def row(where: Location, text: str) -> Markup:
        facts = []
        if where in traffic.iterations_at and where not in traffic.moved_at:
            facts.append(amount(traffic.iterations_at[where], "iterations"))
        if where in traffic.moved_at:
            facts.append(amount(traffic.moved_at[where], "B"))
        path = None
        if where in working:
            name, kind = "native" if plan.backend == NATIVE else "Pallas", "path"
            if where in outside or not (plan.launches or plan.backend == NATIVE):
                name, kind = "XLA", "path xla"
            path = tag("span", name, class_=kind, title=outside.get(where))
        said = (tag("div", "↳ ", prose(note), class_="note") for note in notes.get(where, ())[:4])
        indent = f"margin-left:{min(len(text) - len(text.lstrip()), 40)}ch"
        code = tag("div", tag("code", shortened(text.strip(), 200)), said, style=indent)
        return tag(
            "tr",
            tag("td", pins.get(where), where.line, class_="number dim"),
            tag("td", code, class_="code"),
            tag("td", ", ".join(facts), class_="number dim"),
            tag("td", path),
            class_="found" if where in pins else None,
        )

    rows = []
    for file, lines in files.items():
        shown: list[int] = []
        for line in sorted(lines):
            is_near = shown and line - shown[-1] <= MAX_GAP + 1 and len(wanted) < MAX_LINES // 2
            shown += range(shown[-1] + 1 if is_near else line, line + 1)
        texts = "\n".join(linecache.getline(file, line).rstrip().expandtabs(4) for line in shown)
        if shown:
            rows.append(tag("tr", tag("td", Location(file, 0).file_name, colspan=4, class_="file")))
        for line, text in zip(shown, textwrap.dedent(texts).split("\n"), strict=False):
            if text or line in lines:
                rows.append(row(Location(file, line), text or "(no source)"))
    yield tag("table", rows, class_="source")
    if len(wanted) > MAX_LINES:
        yield tag("p", f"{len(wanted) - MAX_LINES:,} more lines are left out.", class_="dim")
