"""Draw an estimate: its advice, the pipes' times, one core's timeline and the heaviest lines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .._ascend.estimate import Estimate, duration, gain, place, size
from .._ascend.timing.jobs import PipeUse
from .._ascend.timing.pipes import PIPES
from .maps import CORES
from .markup import Markup, heading, joined, prose, shortened, tag

WIDTH, LABELS, LANE = 780, 84, 18
MAX_LINES = 12


def picture(estimate: Estimate) -> Markup:
    title = tag("b", estimate.name), tag("span", f" {estimate.headline}")
    return joined([tag("div", title, class_="title"), _parts(estimate)])


def section(estimate: Estimate | str | None) -> Markup | None:
    """For the report. A string says why there is no estimate."""
    if isinstance(estimate, Estimate):
        return joined([heading("Estimate", estimate.headline), _parts(estimate)])
    return None if estimate is None else heading("Estimate", prose(estimate))


def _parts(estimate: Estimate) -> Iterator[Markup]:
    for misfit in estimate.misfits:
        yield remark("error", "Does not fit", f"{misfit.cause} {misfit.fix}", place(misfit.where))
    for where, guess in estimate.guesses.items():
        yield remark("warning", "A guess", f"{guess}.", place(where))
    if estimate.ignored:
        yield remark("warning", "Ignored", ", ".join(estimate.ignored), "not modelled")
    for piece in estimate.advice:
        title = f"{piece.kind.capitalize()} ({gain(piece)})"
        yield remark("advice", title, piece.change, place(piece.where))
    if not estimate.lines:
        return
    room, whole = estimate.available, estimate.microseconds
    uses = {"launch": PipeUse(estimate.launch), **estimate.memory, **estimate.pipes}
    cores = [
        bar_row(f"{unit} cores", count / room[unit], f"{count} of {room[unit]}")
        for unit, count in estimate.cores.items()
    ]
    peaks = [
        bar_row(name, peak / room[name], f"{size(peak)} of {size(room[name])}")
        for name, peak in estimate.peaks.items()
    ]
    yield tag(
        "div",
        tag("div", heading("Busy time", "A full bar is the whole call."), _times(uses, whole)),
        tag("div", heading("In use", "Buffers at their peak."), tag("table", cores, peaks)),
        class_="row halves",
    )
    yield from _timeline(estimate)
    heaviest = sorted(estimate.lines, key=lambda where: -estimate.lines[where].microseconds)
    lines = {
        f"{place(where)}  {shortened(where.text, 70)}": estimate.lines[where]
        for where in sorted(heaviest[:MAX_LINES])
    }
    more = f" {len(heaviest) - MAX_LINES} lighter lines are left out." * (len(heaviest) > MAX_LINES)
    yield heading("Lines", "Pipes overlap, so these may add up to more than the call.", more)
    yield _times(lines, max(whole, estimate.lines[heaviest[0]].microseconds))


def remark(kind: str, title: str, text: str, where: str) -> Markup:
    words = tag("b", f"{title}: "), prose(text), tag("span", f" ({where})", class_="dim")
    return tag("div", tag("div", words), class_=f"remark {kind}")


def bar_row(label: str, share: float, *numbers: str) -> Markup:
    style = f"width:{min(100 * share, 100):.0f}%"
    bar = tag("div", style=style, class_="bar" + " full" * (share > 1.001))
    cells = (tag("td", number, class_="number") for number in numbers)
    return tag("tr", tag("td", label), tag("td", bar, class_="track"), cells)


def _times(uses: Mapping[str, PipeUse], whole: float) -> Markup:
    rows = (
        bar_row(name, min(time / whole, 1), duration(time), size(nbytes) if nbytes else "")
        for name, (time, nbytes) in uses.items()
    )
    return tag("table", rows)


def _timeline(estimate: Estimate) -> Iterator[Markup]:
    bars = estimate.timeline
    end = max((bar.stop for bar in bars), default=0)
    if not end:
        return
    lanes = [pipe for pipe in PIPES if any(bar.pipe == pipe for bar in bars)]
    lines, scale = sorted({bar.where for bar in bars}), (WIDTH - LABELS) / end
    shapes = []
    for k, pipe in enumerate(lanes):
        box = {"x": LABELS, "y": k * LANE, "width": WIDTH - LABELS, "height": LANE - 4}
        shapes += [tag("text", pipe, x=4, y=k * LANE + 11), tag("rect", **box, class_="ground")]
    for pipe, start, stop, where in bars:
        hover = tag("title", f"{place(where)}, {duration(stop - start)}: {where.text[:80]}")
        shapes.append(
            tag(
                "rect",
                hover,
                x=LABELS + start * scale,
                y=lanes.index(pipe) * LANE,
                width=max((stop - start) * scale, 0.7),
                height=LANE - 4,
                fill=CORES[lines.index(where) % len(CORES)],
                class_="tile",
            )
        )
    height = len(lanes) * LANE + 14
    shapes.append(tag("text", "0", x=LABELS, y=height - 4, class_="dim"))
    shapes.append(
        tag("text", duration(end), x=WIDTH, y=height - 4, text_anchor="end", class_="dim")
    )
    yield heading("One core", "The start of its heaviest work. Colour is the line.")
    view, label = f"0 0 {WIDTH} {height}", f"The pipes of one core, over {duration(end)}"
    yield tag("svg", shapes, width=WIDTH, height=height, viewBox=view, role="img", aria_label=label)
