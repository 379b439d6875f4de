"""Build HTML and SVG in which every plain string stays text; and word the numbers."""

from __future__ import annotations

import decimal
import html
from collections.abc import Iterable
from typing import Any

from ..tracing.analysis.visits import Count

MAX_TEXT = 600


class Markup(str):
    """What `tag` made, and so must not be escaped again."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Children are text, Markup, None, or iterables of these. `class_` stands for `class`."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_plain(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{given}>{joined(children)}</{name}>")


def joined(child: Any) -> Markup:
    if isinstance(child, Markup):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return Markup("".join(map(joined, child)))
    text = "" if child is None else str(child)
    # Jupyter would typeset what lies between two dollars.
    escaped = html.escape(shortened(text, MAX_TEXT)).replace("$", "&#36;")
    return Markup(escaped.encode("utf-8", "replace").decode())


def _plain(value: Any) -> str:
    return f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else str(value)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def heading(title: str, *remarks: Any) -> Markup:
    return tag("div", tag("b", title), tag("span", remarks, class_="dim"), class_="heading")


def prose(text: str) -> list[Any]:
    """A message, with what stands between backticks set as code."""
    return [tag("code", part) if k % 2 else part for k, part in enumerate(text.split("`"))]


def in_bytes(size: int) -> str:
    """To four digits, and rounded up, so that a bound stays one."""
    power = min(max(size.bit_length() - 1, 0) // 10, 6)
    number = float(decimal.Context(4, decimal.ROUND_CEILING).divide(size, 1024**power))
    return f"{number:g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"


def amount(count: Count, unit: str = "") -> str:
    """Such as "1,024 tiles", or "≤ 4 KiB" if the unit is "B" and the count is a bound."""
    if count.is_open:
        return f"{'bytes' if unit == 'B' else unit} as the data decides".lstrip()
    unit = unit.removesuffix("s") if count.hi == 1 else unit
    number = in_bytes(count.hi) if unit == "B" else f"{count.hi:,} {unit}".rstrip()
    return number if count.lo == count.hi else f"≤ {number}"
