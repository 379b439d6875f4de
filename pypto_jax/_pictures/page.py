"""Lay out the pictures of a call, for a notebook or as a page of their own."""

from __future__ import annotations

import functools
import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from .._ascend.estimate import Estimate
from ..kernels.report import Plan
from ..tracing.analysis.traffic import Traffic
from ..tracing.analysis.visits import Count
from ..tracing.checks.findings import Finding
from ..tracing.ir.program import Load, Store
from . import charts, estimates, maps, source
from .markup import Markup, amount, heading, joined, prose, tag
from .report import Log
from .roundings import RoundingErrors
from .subject import Subject
from .tiles import tiles_of

MAX_MAPS = 12
MAX_FINDINGS = 20
ROOT = "pypto-jax"

Numbered = Sequence[tuple[int, Finding]]


def fragment(subject: Subject, plan: Plan | None, findings: tuple[Finding, ...] | None) -> str:
    """It takes its colours from the page around it, and its styles stay inside it."""
    return str(joined([_style(), _call(subject, plan, findings)]))


def of_its_own(*parts: Markup) -> str:
    return str(
        joined([_style(), tag("div", parts, class_=f"{ROOT} tex2jax_ignore mathjax_ignore")])
    )


def document(title: str, log: Log) -> str:
    calls = [
        _call(subject, None, findings, log.estimates.get(subject), log.roundings.get(subject))
        for subject, findings in log.calls.items()
    ]
    remark = None if calls else "The program called no kernel."
    if not log.is_complete:
        remark = f"Only {len(calls)} of its distinct calls are shown, those with findings first."
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
        "<style>:root{color-scheme:light dark}body{margin:16px auto;padding:0 16px;max-width:900px;"
        "background:#fff;color:#1d2127}"
        "@media(prefers-color-scheme:dark){body{background:#15181d;color:#e2e5ea}}</style>"
    )
    banner = tag("div", tag("p", title, remark and f": {remark}", class_="dim"), class_=ROOT)
    totals = (
        tag("div", tag("pre", Markup(html.escape(str(log.totals)))), class_=ROOT)
        if log.sums
        else None
    )
    page = tag("head", head, tag("title", title), _style()), tag("body", banner, totals, calls)
    return "<!doctype html>" + tag("html", page, lang="en")


@functools.cache
def _style() -> Markup:
    rules = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    return tag("style", Markup(re.sub(r"\s+", " ", re.sub(r"/\*.*?\*/", "", rules))))


def _call(
    subject: Subject,
    plan: Plan | None,
    findings: tuple[Finding, ...] | None,
    estimate: Estimate | str | None = None,
    rounding: RoundingErrors | None = None,
) -> Markup:
    plan = plan or subject.plan()
    traffic, program = subject.traffic(), subject.program
    gravest = sorted(findings or (), key=lambda finding: not finding.is_error)
    numbered = list(enumerate(gravest[:MAX_FINDINGS], 1))
    how = f" on {plan.platform}: {plan.path} ({plan.backend})"
    memories = subject.occupancy(traffic)
    legend = "Steps are numbered by source line."
    if any(memory.is_estimate for memory in memories):
        legend += " An estimate: a tile of each live vector operand."
    text = [Markup(joined(line) + "\n") for line in str(plan).split("\n")[: source.MAX_LINES]]
    return tag(
        "div",
        tag("div", tag("b", plan.name), tag("span", how, class_="dim"), class_="title"),
        None if findings is None else _findings(numbered, len(findings)),
        rounding.section() if rounding and rounding.lines else None,
        _tiles(traffic, numbered),
        estimates.section(estimate),
        _section(
            "On-chip memory, for each core", legend, list(map(charts.occupancy_chart, memories))
        ),
        tag("div", _moved(traffic), _arithmetic(traffic), class_="row halves"),
        heading("Source", "Each line's iterations or bytes moved, and its path."),
        source.listing(program, traffic, plan, numbered),
        tag("details", tag("summary", "The plan as text"), tag("pre", text)),
        class_=f"{ROOT} tex2jax_ignore mathjax_ignore",
    )


def _section(title: str, remark: Any, figures: Sequence[Markup]) -> Any:
    return [heading(title, remark), tag("div", figures, class_="row")] if figures else None


def _findings(numbered: Numbered, total: int) -> Iterator[Markup]:
    if not total:
        yield tag("p", "The checks found nothing.", class_="clean")
    for number, finding in numbered:
        lines = dict.fromkeys(filter(None, (finding.where, finding.other)))
        places = " and ".join(f"{at.file_name}, line {at.line}" for at in lines)
        kind = "error" if finding.is_error else "warning"
        words = tag("b", f"{kind.title()}: "), prose(finding.summary)
        advice = tag("div", prose(finding.fix), f" ({places})", class_="dim")
        body = tag("div", words, advice)
        yield tag("div", source.pin(number, finding), body, class_=f"finding {kind}")
    if total > len(numbered):
        yield tag("p", f"{total - len(numbered)} more findings are left out.", class_="dim")


def _tiles(traffic: Traffic, numbered: Numbered) -> Any:
    wanted = dict.fromkeys(
        (access.window.buffer, isinstance(access.statement, Store))
        for access in traffic.accesses
        if access.window.buffer.scope.name == "gm" and access.window.buffer.size
    )
    named = {finding.tensor for _, finding in numbered}
    kept = sorted(wanted, key=lambda pair: pair[0].name not in named)[:MAX_MAPS]
    figures = []
    keys: dict[str, str] = {}
    for buffer, is_written in sorted((p for p in wanted if p in kept), key=lambda p: p[1]):
        groups = tiles_of(traffic, buffer, Store if is_written else Load)
        count = functools.reduce(Count.plus, (tiles.count for tiles in groups))
        ragged = sum(int(tiles.is_ragged.sum()) for tiles in groups)
        verb = "written" if is_written else "read"
        facts = amount(count, "tiles") + f", {ragged:,} ragged" * bool(ragged)
        moved = functools.reduce(Count.plus, (tiles.access.nbytes() for tiles in groups))
        if moved.lo == moved.hi and moved.hi >= 1.1 * buffer.nbytes:
            facts += f"; {moved.hi / buffer.nbytes:.3g}× its size in all"
        picture = maps.TileMap(buffer, groups).draw(f"{buffer.name} {verb}: {facts}", numbered)
        kind = tag("span", f" {buffer.dtype.name}{list(buffer.shape)}", class_="dim")
        caption = tag("figcaption", tag("b", buffer.name), kind, f" {verb}")
        figures.append(tag("figure", caption, picture, tag("div", facts, class_="facts")))
        keys.update(key for tiles in groups for key in maps.legend(tiles))
    legend = [
        tag("span", tag("i", style=f"background:{background}"), text, class_="key")
        for background, text in keys.items()
    ]
    if len(wanted) > MAX_MAPS:
        legend.append(tag("span", f"{len(wanted) - MAX_MAPS} more maps are left out."))
    return _section("Tiles", legend, figures)


def _moved(traffic: Traffic) -> Markup | None:
    rows = [(f"{a} → {b}", count, "B") for (a, b), count in traffic.moved.items() if count.hi]
    return _table("Bytes moved", rows)


def _arithmetic(traffic: Traffic) -> Markup | None:
    totals: dict[tuple[str, bool], Count] = defaultdict(Count)
    for name, is_product, count, *_ in traffic.operations:
        totals[name, is_product] = totals[name, is_product].plus(count)
    rows = [
        (name, count, "multiply-adds" if is_product else "elements")
        for (name, is_product), count in sorted(totals.items(), key=lambda item: -item[1].hi)
    ]
    return _table("Arithmetic", rows)


def _table(title: str, rows: Sequence[tuple[str, Count, str]]) -> Markup | None:
    has_bounds = any(count.lo != count.hi and not count.is_open for _, count, _ in rows)
    remark = "≤ marks an upper bound." if has_bounds else None
    return tag("div", heading(title, remark), charts.bars(rows)) if rows else None
