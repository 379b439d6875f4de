"""Draw a memory's occupancy, and tables of bars."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from .._ascend.occupancy import Occupancy
from ..tracing.analysis.visits import Count
from ..tracing.ir.shapes import cdiv
from .maps import CORES
from .markup import Markup, amount, in_bytes, shortened, tag

WIDTH, HEIGHT = 400, 84
MAX_ALLOCATIONS = 60
MAX_BARS = 10
_CHARACTER_WIDTH = 6.2


def occupancy_chart(occupancy: Occupancy) -> Markup:
    capacity, peak, steps = occupancy.capacity, occupancy.peak, occupancy.lines
    sign = "≈ " if occupancy.is_estimate else "≤ " * occupancy.is_bound
    share = f"{peak / capacity:.1%}"
    summary = f" peak {sign}{in_bytes(peak)} of {in_bytes(capacity)}"
    caption = tag("figcaption", tag("b", occupancy.memory), tag("span", summary, class_="dim"))
    # The chart is scaled to the peak, and the gauge above it to the capacity.
    filled = WIDTH * min(peak / capacity, 1.0)
    gauge = [
        tag("rect", y=-24, width=WIDTH - 50, height=10, class_="ground"),
        tag(
            "rect",
            y=-24,
            width=max(filled * (WIDTH - 50) / WIDTH, 1.0),
            height=10,
            class_="over" if peak > capacity else "gauge",
        ),
        tag("text", share, x=WIDTH, y=-15, text_anchor="end"),
    ]
    top = max(*occupancy.levels(), 1)
    top = capacity if top < capacity < 4 * top else top
    limit = []
    if capacity <= top:
        y = HEIGHT * (1 - capacity / top)
        limit = [
            tag("line", x2=WIDTH, y1=y, y2=y, class_="limit"),
            tag("text", "capacity", x=WIDTH, y=y - 3, text_anchor="end", class_="dim"),
        ]
    every = cdiv(len(steps), 14)
    ticks = [
        tag("text", where.line, x=(k + 0.5) * WIDTH / len(steps), y=HEIGHT + 13, class_="tick dim")
        for k, where in list(enumerate(steps))[::every]
    ]
    ground = tag("rect", width=WIDTH, height=HEIGHT, class_="ground")
    body = gauge, ground, _allocations(occupancy, top), limit, ticks
    size = {"width": WIDTH + 8, "height": HEIGHT + 46}
    view, label = f"-4 -28 {WIDTH + 8} {HEIGHT + 46}", occupancy.memory + summary
    return tag(
        "figure", caption, tag("svg", body, **size, viewBox=view, role="img", aria_label=label)
    )


def _allocations(occupancy: Occupancy, top: int) -> Iterator[Markup]:
    steps, allocations = len(occupancy.lines), occupancy.allocations
    across, up = WIDTH / steps, HEIGHT / top
    if len(allocations) > MAX_ALLOCATIONS or steps > WIDTH:
        levels, every = occupancy.levels(), cdiv(steps, 100)
        for k in range(0, steps, every):
            height, width = max(levels[k : k + every]) * up, min(every, steps - k) * across
            yield tag(
                "rect", x=k * across, y=HEIGHT - height, width=width, height=height, fill=CORES[0]
            )
        return
    below = [0] * steps
    colours = dict(zip(dict.fromkeys(t.name for t in allocations), itertools.cycle(CORES)))
    for allocation in allocations:
        colour = colours[allocation.name]
        name = allocation.name + f" ×{allocation.copies}" * (allocation.copies > 1)
        size = "≤ " * allocation.is_bound + in_bytes(allocation.nbytes)
        span = range(allocation.first, allocation.last + 1)
        for base, run in itertools.groupby(span, below.__getitem__):
            first, *rest = run
            x, width, height = first * across, (1 + len(rest)) * across, allocation.nbytes * up
            y = HEIGHT - base * up - height
            title, box = tag("title", f"{name}: {size}"), {"x": x, "y": y, "width": width}
            kind = "tile" + " tiny" * (height < 3)
            yield tag("rect", title, **box, height=max(height, 1.0), fill=colour, class_=kind)
            room = int((width - 6) / _CHARACTER_WIDTH)
            if height >= 12 and room >= 5:
                label = f"{name}, {size}" if len(f"{name}, {size}") <= room else name
                yield tag(
                    "text", shortened(label, room), x=x + 4, y=y + height / 2 + 4, class_="ink"
                )
        for step in span:
            below[step] += allocation.nbytes


def bars(rows: Sequence[tuple[str, Count, str]]) -> Markup:
    """Each row is a label, a count and its unit. Bars of one unit have one scale."""
    longest = {
        unit: max(n.hi * (not n.is_open) for _, n, other in rows if other == unit)
        for _, _, unit in rows
    }
    drawn = []
    for label, count, unit in rows[:MAX_BARS]:
        width = f"width:{min(max(100 * count.hi / max(longest[unit], 1), 1), 100):.0f}%"
        bar = tag("div", style=width, class_="bar" + " bound" * (count.lo != count.hi))
        ends = None if count.is_open else f"{count.lo:,} to {count.hi:,}"
        number = tag("td", amount(count, unit), class_="number", title=ends)
        drawn.append(tag("tr", tag("td", label), tag("td", bar, class_="track"), number))
    if len(rows) > MAX_BARS:
        more = f"and {len(rows) - MAX_BARS} smaller"
        drawn.append(tag("tr", tag("td", more, colspan=3, class_="dim")))
    return tag("table", drawn, class_="bars")
