"""Matrix products by Goto's algorithm: blocks for each cache, and a micro-kernel in registers.

for each block of rows, and of the summed axis:  pack the left operand
    for each panel of columns:  pack it, so that it lies contiguous in the first cache
        for each 6 rows:        c[6, panel] += a[6, depth] @ b[depth, panel]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, even_size, replaced
from .graph import Convert, Padded, Pointwise, Product
from .indices import Place, flattened
from .lanes import Pointer
from .llvm import Reg
from .microkernels import FULL_RATE, UNROLLED, MicroKernel, Prefetch, piece_bytes
from .nests import Nests
from .packing import TASKS, Left, Packer, frame_of

_MOST_COLUMNS = 512
# Rows that are fewer bytes apart are one stream, which the hardware prefetches by itself.
_FAR_APART = 512


class Blocked:
    def __init__(self, nests: Nests, node: Product, target: Pointer) -> None:
        self._nests, self._node, self._target = nests, node, target
        self._packer, self._strides = (
            Packer(nests, node),
            dense_strides(frame_of(node, nests.processor)),
        )

    def emit(self) -> None:
        nests, packer, (*sizes, rows, columns) = self._nests, self._packer, self._node.shape
        height, work = packer.height, self._work(columns, packer.words)
        with (
            nests.loops([*sizes, cdiv(rows, height)], work) as (*batch, down),
            nests.temporary((height, packer.left_pitch), self._node.dtype) as block,
            nests.loop(0, cdiv(packer.words, packer.steps * packer.step)) as part,
        ):
            corner = (*batch, down * height, part * packer.steps * packer.step)
            wanted = scalars.clamp(self._node.rows - down * height, 0, height)
            self._columns(packer.pack_left(block, corner, wanted), corner)

    def _work(self, columns: int, words: int) -> int:
        """Reading the right operand takes as long as a few rows do."""
        return (self._packer.height + 8) * columns * words // 2

    def _columns(self, left: Left, corner: Place) -> None:
        """Threads take groups of blocks. Each group is read in the order in which it lies."""
        nests, packer, dtype = self._nests, self._packer, self._node.dtype
        width, size = packer.panel * packer.spread, packer.spread * packer.panel_pitch
        blocks, first = cdiv(self._node.shape[-1], width), corner[-1]
        group = even_size(blocks, max(min(blocks // TASKS, _MOST_COLUMNS // width), 1))
        steps = scalars.minimum(scalars.ceildiv(packer.words - first, packer.step), packer.steps)
        work = self._work(group * width, packer.steps * packer.step)
        with (
            nests.loops([cdiv(blocks, group)], work) as (task,),
            nests.temporary([size], dtype) as memory,
        ):
            if self._node.shape[-1] % packer.panel and not packer.is_along_depth:
                nests.ir.clear(memory.at(0, dtype), nests.ir.constant(size * dtype.itemsize))
            packed = Pointer(memory.at(packer.spare, dtype))
            count = scalars.minimum(blocks - task * group, group)
            order = -1 if packer.is_along_depth else 1
            majors, minors = (steps, count)[::order]
            with nests.loop(0, majors) as major, nests.loop(0, minors) as minor:
                step, block = (major, minor)[::order]
                # After the last block comes the next one in memory, even in the user's own loop.
                is_last = scalars.less_equal(minors, minor + 1)
                ahead, beside = (major + is_last, scalars.select(is_last, 0, minor + 1))[::order]
                if blocks > group:
                    is_done = scalars.less_equal(steps, ahead)
                    ahead, beside = scalars.select(is_done, 0, ahead), beside + is_done * group
                here = first + step * packer.step, (task * group + block) * width
                coming = first + ahead * packer.step, (task * group + beside) * width
                self._block(left, packed, corner, here, coming)

    def _block(
        self, left: Left, packed: Pointer, corner: Place, here: Place, coming: Place
    ) -> None:
        """The left operand's block at `corner`, times the right's at a word and column `here`."""
        nests, packer, evaluate = self._nests, self._packer, self._nests.indices.evaluate
        (*batch, top, start), (first, column), pitch = corner, here, self._strides[-2]
        words = scalars.minimum(packer.words - first, packer.step)
        right = packer.pack_right(packed, (*batch, *here), words, left)
        prefetch = self._prefetcher((*batch, *coming), left.height)
        with nests.loop(0, packer.panels_from(column)) as panel:
            results = flattened((*batch, top, column + panel * packer.panel), self._strides)
            for kernel, row in self._kernels(left.height, right.is_safe):
                ahead = prefetch(panel, row)
                nests.ir.run(
                    kernel.defined_in(nests.ir, bool(ahead)),
                    left.words.offset(evaluate(row * left.pitch + first - start), kernel.word),
                    *map(evaluate, (left.pitch, first - start)),
                    right.words.offset(evaluate(panel * packer.panel_pitch), kernel.word),
                    *map(
                        evaluate,
                        (right.pitch, self._node.shape[-1] - 1 - column, words // kernel.unit),
                    ),
                    self._target.at(evaluate(results + row * pitch), self._node.dtype),
                    *map(evaluate, (pitch, first)),
                    *ahead,
                )

    def _kernels(self, height: Index, is_safe: Index) -> Iterator[tuple[MicroKernel, Index]]:
        """Micro-kernels that cover the rows, each with its first row, inside a loop of its own."""
        tallest, runs = self._packer.kernel, list[tuple[MicroKernel, Index, Index]]()
        done: Index = 0
        for rows in (n for n in (6, 4, 2, 1) if n <= min(tallest.rows, self._packer.height)):
            count = (height - done) // rows
            if rows == 6:  # Two rows alone leave the multipliers idle; twice four do not.
                count = scalars.maximum(count - scalars.equal(height % 6, 2), 0)
            runs.append((tallest._replace(rows=rows), done, count * is_safe))
            done += count * rows
        if exact := tallest.dot.exact:
            for rows, first, count in ((4, 0, height // 4), (1, height - height % 4, height % 4)):
                runs.append((tallest._replace(dot=exact, rows=rows), first, count * (1 - is_safe)))
        for kernel, first, count in runs:
            if count != 0:
                with self._nests.loop(0, count) as block:
                    yield kernel, first + block * kernel.rows

    def _prefetcher(self, corner: Place, height: Index) -> Callable[[Index, Index], Sequence[Reg]]:
        """For each panel and row, its part of the right operand's block at `corner`."""
        nests, packer, evaluate = self._nests, self._packer, self._nests.indices.evaluate
        kernel, axis = packer.kernel, len(corner) - 2 + packer.is_along_depth
        corner = replaced(corner, len(corner) - 2, corner[-2] * kernel.dot.per_word)
        first, second = (
            nests.origin(packer.right, at, (Convert, Padded, Pointwise))
            for at in (corner, replaced(corner, axis, corner[axis] + 1))
        )
        if not (first and second):
            return lambda *_: ()
        block, offset, dtype = first
        start, pitch = block.at(evaluate(offset), dtype), (second[1] - offset) * dtype.itemsize
        if scalars.bounds(pitch)[1] < _FAR_APART:
            return lambda *_: ()
        shape = packer.step * kernel.dot.per_word, packer.panel * packer.spread
        rows, length = reversed(shape) if packer.is_along_depth else shape
        shift = (cdiv(length * dtype.itemsize, piece_bytes(kernel.lanes)) - 1).bit_length()
        trips = packer.step // kernel.unit // UNROLLED
        calls = scalars.maximum(scalars.ceildiv(height, kernel.rows), 1)
        even = scalars.ceildiv(cdiv((rows << shift) * FULL_RATE, trips * packer.spread), calls)
        rate = evaluate(scalars.minimum(even, FULL_RATE))

        def part(panel: Index, row: Index) -> Prefetch:
            trip = (panel * calls + scalars.ceildiv(row, kernel.rows)) * trips
            return Prefetch(start, evaluate(pitch), evaluate(shift), evaluate(trip), rate)

        return part
