"""Draw the tiles of a tensor: as rectangles, or as a small image when there are many."""

from __future__ import annotations

import base64
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..tracing.checks.findings import Finding
from ..tracing.ir.program import Buffer
from ..tracing.ir.scalars import symbol
from .markup import Markup, tag
from .tiles import Boxes, Tiles, place, rows_and_columns, runs_as_boxes

WIDTH, MAX_HEIGHT, MIN_HEIGHT, ROW_HEIGHT = 272, 136, 34, 20
MAX_VECTOR_BOXES = 300
MAX_MARKED_BOXES = 24

# Mid-tones, which stand out on white and on black. Red and orange are for findings.
CORES = ("#4e8fd9", "#55b98d", "#a583d8", "#d3c452", "#56bfd6", "#d98cb8", "#8fae4e", "#b0967c")
RAMP_STOPS = ("#4f6fd0", "#3fa7c4", "#5fc08b", "#d9c94e")
_SHADES = 48


def _rgb(colours: Sequence[str]) -> np.ndarray:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours])


def _palette() -> np.ndarray:
    """The cores, the ramp and grey; then all again, darker, for ragged tiles."""
    stops, at = _rgb(RAMP_STOPS), np.linspace(0, len(RAMP_STOPS) - 1, _SHADES)
    ramp = np.stack([np.interp(at, range(len(stops)), channel) for channel in stops.T], 1)
    plain = np.concatenate([_rgb(CORES), ramp, _rgb(["#9aa1ab"])])
    return np.concatenate([plain, plain * 0.55]).astype(np.uint8)


_PALETTE = _palette()
_GREY, _DARKER = len(_PALETTE) // 2 - 1, len(_PALETTE) // 2


def _hex(colour: int) -> str:
    return "#" + _PALETTE[colour].tobytes().hex()


def _cores(tiles: Tiles) -> np.ndarray | None:
    """The core of each visit, in a program that names them."""
    visits = tiles.access.visits
    loop = next((loop for loop in visits.loops if loop.kind == "cores"), None)
    return None if loop is None else tiles.spread(visits.range(symbol(loop.index)).lo).astype(int)


def _colours(tiles: Tiles) -> np.ndarray:
    """A place in the palette for each visit."""
    cores = _cores(tiles)
    if cores is None:
        # A branch takes its colours from the loop around it, so that its arms agree.
        around = tiles.access.visits
        order = np.arange(around.size)
        while around.loop is None and around.outer is not None:
            order, around = around.origin[order], around.outer
        shades = len(CORES) + order * (_SHADES - 1) // max(around.size - 1, 1)
    else:
        shades = cores % len(CORES)
    return np.where(tiles.is_placed, shades + _DARKER * tiles.is_ragged, _GREY)


def legend(tiles: Tiles) -> Iterator[tuple[str, str]]:
    """CSS backgrounds, and what each means."""
    cores, placed = _cores(tiles), tiles.is_placed[tiles.boxes.visit]
    if cores is not None and placed.any():
        more = f", {len(CORES)}, …" * bool(cores.max() >= len(CORES))
        for core, colour in enumerate(CORES[: cores.max() + 1]):
            yield colour, str(core) if core else f"core 0{more}"
    elif placed.any() and tiles.access.visits.loops:
        step = "tile" if tiles.from_tile_shape else "iteration"
        yield f"linear-gradient(90deg,{','.join(RAMP_STOPS)});width:36px", f"first to last {step}"
    if tiles.is_ragged.any():
        yield _hex(_DARKER), "darker: ragged"
    if not placed.all():
        yield _hex(_GREY), "somewhere in here"


class TileMap:
    def __init__(self, buffer: Buffer, groups: list[Tiles]) -> None:
        self.buffer, self.groups = buffer, groups
        self.rows, self.columns = rows_and_columns(buffer)
        natural = WIDTH * self.rows // self.columns
        self.height = min(max(natural, MIN_HEIGHT, ROW_HEIGHT * self.rows), MAX_HEIGHT)

    def draw(self, title: str, findings: Sequence[tuple[int, Finding]]) -> Markup:
        picture = self._rectangles() or self._image()
        frame = tag("rect", width=WIDTH, height=self.height, class_="ground")
        layers: list[Any] = [frame, picture]
        for number, finding in reversed(findings):
            boxes, pin = self._marks(number, finding)
            # Among the elements that were never written may lie some that were.
            layers.insert(1 if finding.kind == "unfilled" else len(layers), boxes)
            layers.append(pin)
        size = {"width": WIDTH + 8, "height": self.height + 8}
        view = f"-4 -4 {WIDTH + 8} {self.height + 8}"
        return tag("svg", layers, **size, viewBox=view, role="img", aria_label=title)

    def _rect(self, box: Sequence[int], *children: Any, least: float = 0.6, **style: Any) -> Markup:
        top, bottom, left, right = box[:4]
        across, down = WIDTH / self.columns, self.height / self.rows
        width, height = max((right - left) * across, least), max((bottom - top) * down, least)
        x, y = min(left * across, WIDTH - width), min(top * down, self.height - height)
        return tag("rect", *children, x=x, y=y, width=width, height=height, **style)

    def _rectangles(self) -> list[Markup] | None:
        """None if there are too many. Of those in one place, the last is drawn."""
        if sum(tiles.boxes.top.size for tiles in self.groups) > 100 * MAX_VECTOR_BOXES:
            return None
        last: dict[tuple[int, ...], tuple[Tiles, int, int]] = {}
        for tiles in self.groups:
            colours = _colours(tiles).tolist()
            for *box, visit in np.stack(tiles.boxes, 1).tolist():
                last[*box, colours[visit] == _GREY] = tiles, visit, colours[visit]
        if len(last) > MAX_VECTOR_BOXES:
            return None
        drawn = []
        for key in sorted(last, key=lambda key: not key[4]):
            tiles, visit, colour = last[key]
            what = place(self.buffer, *key[:4])
            what = f"somewhere in {what}" if colour == _GREY else what
            line = f"line {tiles.access.statement.site.where.line}"
            words = [what, tiles.label(visit), line, "ragged" * (colour >= _DARKER)]
            is_tiny = (key[3] - key[2]) * WIDTH < 3 * self.columns or (
                (key[1] - key[0]) * self.height < 3 * self.rows
            )
            drawn.append(
                self._rect(
                    key,
                    tag("title", "; ".join(filter(None, words))),
                    fill=_hex(colour),
                    class_="tile" + " tiny" * is_tiny + " ragged" * (colour >= _DARKER),
                )
            )
        return drawn

    def _image(self) -> Markup:
        """A pixel has the colour of a tile in it, and of a ragged one if there is any."""
        height, width = min(self.rows, self.height), min(self.columns, WIDTH)
        keys, colours = [], []
        for tiles in self.groups:
            top, bottom, left, right, visit = tiles.boxes
            rows = _pixels(top, bottom, self.rows, height)
            columns = _pixels(left, right, self.columns, width)
            keys.append(np.ravel_multi_index((*rows, *columns), (WIDTH + 1,) * 4))
            colours.append(_colours(tiles)[visit])
        key, colour = np.concatenate(keys), np.concatenate(colours)
        pixels = np.full((height, width), len(_PALETTE), np.uint8)
        for layer in (colour == _GREY, colour < _GREY, colour > _GREY):
            distinct, at = np.unique(key[layer][::-1], return_index=True)
            sides = np.unravel_index(distinct, (WIDTH + 1,) * 4)
            for a, b, c, d, shade in np.stack([*sides, colour[layer][::-1][at]], 1).tolist():
                pixels[a:b, c:d] = shade
        address = "data:image/png;base64," + base64.b64encode(_png(pixels)).decode()
        return tag(
            "image", href=address, width=WIDTH, height=self.height, preserveAspectRatio="none"
        )

    def _marks(self, number: int, finding: Finding) -> tuple[list[Markup], Markup | None]:
        """The tile of the finding's iteration, outlined, and the elements that it names."""
        kind, title = "error" if finding.is_error else "warning", tag("title", finding.summary)
        is_mine = finding.tensor == self.buffer.name
        tiles = [box for group in self.groups for box in _tiles_at(group, finding, is_mine)]
        outlined = list(dict.fromkeys(tiles))[:MAX_MARKED_BOXES]
        boxes = [self._rect(box, title, least=5.0, class_=f"mark {kind}") for box in outlined]
        filled = []
        # A PyPTO window overruns along one axis, which a stretch of elements cannot show.
        is_stretch = finding.kind != "bounds" or self.groups[0].access.is_exact
        has_line = any(g.access.statement.site.where == finding.where for g in self.groups)
        if is_mine and finding.elements and is_stretch and has_line:
            first, last = np.clip(finding.elements, 0, self.buffer.size - 1)[:, None]
            filled = _listed(runs_as_boxes(self.buffer, first, last + 1, first))
        boxes += [self._rect(box, title, least=4.0, class_=f"elements {kind}") for box in filled]
        if not boxes:
            return [], None
        top, bottom, left, right = (filled or outlined)[0]
        x, width = (left + right) / 2 * WIDTH / self.columns, (right - left) * WIDTH / self.columns
        if width < 28:  # The pin would hide what it points at.
            x += (width / 2 + 11) * (1 if x < WIDTH / 2 else -1)
        y = min(max((top + bottom) / 2 * self.height / self.rows, 8.0), self.height - 8.0)
        disc = tag("circle", title, cx=x, cy=y, r=8)
        return boxes, tag("g", disc, tag("text", number, x=x, y=y + 4), class_=f"pin {kind}")


def _pixels(start: Any, stop: Any, elements: int, pixels: int) -> tuple[Any, Any]:
    first = start * pixels // elements
    return first, np.maximum(stop * pixels // elements, first + 1)


def _listed(boxes: Boxes) -> list[tuple[int, ...]]:
    return list(map(tuple, np.stack(boxes[:4], 1)[:MAX_MARKED_BOXES].tolist()))


def _tiles_at(tiles: Tiles, finding: Finding, is_named: bool) -> list[tuple[int, ...]]:
    """For a finding on a tensor in GM, that line's tile. For any other, the iteration's."""
    is_line = tiles.access.statement.site.where == finding.where
    is_access = finding.kind in ("race", "bounds", "overhang", "unfilled")
    if not finding.indices or tiles.from_tile_shape or (is_access and not is_line):
        return []
    chosen, shared = tiles.spread(True), 0
    for (name, values), (wanted, number) in zip(tiles.variables(), finding.indices, strict=False):
        if name != wanted:
            return []
        chosen, shared = chosen & (values == number), shared + 1
    if not shared or (finding.kind == "race" and not is_named):
        return []
    boxes = tiles.boxes.take(chosen[tiles.boxes.visit])
    if is_line and chosen.any() and not boxes.top.size:
        boxes = tiles.nearest_element(int(chosen.argmax()))
    return _listed(boxes)


def _png(pixels: np.ndarray) -> bytes:
    """Places in the palette. The one just past its end is transparent."""
    height, width = pixels.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE": _PALETTE.tobytes() + bytes(3),
        b"tRNS": b"\xff" * len(_PALETTE) + b"\0",
        b"IDAT": zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes()),
        b"IEND": b"",
    }
    parts = (
        (struct.pack(">I", len(data)), name, data, struct.pack(">I", zlib.crc32(name + data)))
        for name, data in chunks.items()
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(itertools.chain(*parts))
