"""Run PTX on CPU. A register is an array with an element for each thread of a few blocks.

Threads that are at one instruction take it together, and the earliest instruction goes first.
Those that reach a barrier or a warp's instruction wait there for the rest of their block or warp.
"""

import re

import numpy as np

from tests.kernels.gpu.ptx.arithmetic import calculate, compared, converted
from tests.kernels.gpu.ptx.sanitizer import POISON, Finding, Memory
from tests.kernels.gpu.ptx.syntax import PAIRS, TYPES, UNSIGNED, members

WARP = 32
_ARRAY_BITS = 40  # The bits of a global address above these say which array it is in.
_SHARED_START = 1024
_GENERIC = {"global": 0, "shared": 200 << _ARRAY_BITS, "local": 201 << _ARRAY_BITS}
_BY_WARPS = {"shfl", "mma", "ldmatrix"}


def launch(listing, blocks, threads, shared_bytes, arrays):
    """The kernel says which of the `arrays` each pointer is, with the made-up `bind`."""
    at_once = max(4096 // threads, 1)
    with np.errstate(all="ignore"):
        for first in reversed(range(0, blocks, at_once)):
            numbers = np.arange(first, min(first + at_once, blocks))
            Machine(listing, numbers, threads, shared_bytes, arrays).run()


class Machine:
    """`on` marks the threads that take the current instruction, which `do_<op>` carries out."""

    def __init__(self, listing, blocks, threads, shared_bytes, arrays):
        self.listing, self.threads, self.arrays = listing, threads, arrays
        self.count, self.shared_bytes = len(blocks) * threads, shared_bytes
        self.slot, self.thread = np.divmod(np.arange(self.count), threads)
        self.block, self.phase = blocks[self.slot], np.zeros(self.count, int)
        self.shared = Memory("shared memory", np.full(len(blocks) * shared_bytes, POISON, np.uint8))
        self.local = np.zeros((self.count, max(listing.local.values(), default=0)), np.uint8)
        self.bound, self.copies, self.constants = {}, [], {}
        known = {"%tid.x": self.thread, "%ctaid.x": self.block, "%laneid": self.thread % WARP}
        known |= {f"%{name}.{axis}": 0 for name in ("tid", "ctaid") for axis in "yz"}
        known |= {"%ntid.x": threads, "%ntid.y": 1, "%ntid.z": 1}
        known |= dict.fromkeys(listing.shared, _SHARED_START) | dict.fromkeys(listing.local, 0)
        for number, (name, data) in enumerate(listing.tables.items(), 100):
            self.bound[number], known[name] = Memory(name, data, True), number << _ARRAY_BITS
        self.registers = {name: np.full(self.count, x, np.uint64) for name, x in known.items()}

    def run(self):
        waiting, code = {0: np.ones(self.count, bool)}, self.listing.code
        while waiting:
            for place in sorted(waiting):
                if (group := self._ready(code[place], waiting[place])).any():
                    break
            else:
                raise Finding(f"only some threads reach `{code[min(waiting)].text}`")
            moves = [(place, waiting.pop(place) & ~group), *self._advance(place, group, waiting)]
            for place, group in moves:
                if group.any():
                    waiting[place] = waiting.get(place, False) | group

    def _unit(self, instruction):
        if instruction.op in ("bar", "barrier"):
            return WARP if "warp" in instruction.modifiers else self.threads
        return WARP if instruction.op in _BY_WARPS else 1

    def _ready(self, instruction, group):
        unit = self._unit(instruction)
        return group.reshape(-1, unit).all(1).repeat(unit)

    def _advance(self, start, group, waiting):
        """Run until the threads branch or may meet others. Returns where each of them then is."""
        is_everyone = group.all()
        for place in range(start, len(self.listing.code)):
            instruction = guard, op, modifiers, types, args, text = self.listing.code[place]
            may_meet = place in waiting or self._unit(instruction) > 1
            if place > start and not is_everyone and may_meet:
                return [(place, group)]
            self.on = group & self.get(guard, "pred") if guard else group
            self.is_masked = bool(guard) or not is_everyone
            if op in ("bra", "ret", "exit"):
                taken = [(self.listing.labels[args[0]], self.on)] if op == "bra" else []
                return [*taken, (place + 1, group & ~self.on)]
            try:
                if special := getattr(self, f"do_{op}", None):
                    special(modifiers, types, *args)
                else:
                    self._calculate(op, modifiers, types[-1], *args)
            except Exception as error:
                kind = Finding if isinstance(error, Finding) else NotImplementedError
                raise kind(f"{error}, at `{text}`") from error
        return []

    def get(self, operand, kind):
        dtype = TYPES.get(kind, kind)
        bits, x = UNSIGNED[dtype.itemsize], self.registers.get(operand)
        if x is not None:
            return x if dtype.kind == "b" else x.astype(bits, copy=False).view(dtype)
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        if operand[0] == "{":
            parts = members(operand)
            words = [self.get(part, UNSIGNED[dtype.itemsize // len(parts)]) for part in parts]
            return np.stack(words, 1).view(dtype)[:, 0]
        if symbol := re.fullmatch(r"([A-Za-z_$][\w$]*)\+(\d+)", operand):
            return (self.get(symbol[1], "u64") + int(symbol[2])).astype(bits).view(dtype)
        if (operand, dtype) not in self.constants:
            number = 0xA5A5A5A5A5A5A5A5  # A register that was never written.
            if operand[:2].lower() in ("0f", "0d"):
                number = int(operand[2:], 16)
            elif operand[0] in "-0123456789":
                number = int(operand.rstrip("U"), 0)
            x = np.full(self.count, number % 256**dtype.itemsize, bits)
            self.constants[operand, dtype] = x != 0 if dtype.kind == "b" else x.view(dtype)
        return self.constants[operand, dtype]

    def put(self, operand, x):
        if operand[0] == "{":
            parts = members(operand)
            words = np.ascontiguousarray(x).view(UNSIGNED[x.itemsize // len(parts)])
            for k, part in enumerate(parts):
                self.put(part, words[k :: len(parts)].copy())
        elif operand != "_":
            if x.dtype != bool:
                x = x if x.dtype.kind == "i" else x.view(UNSIGNED[x.itemsize])
                x = x.astype(UNSIGNED[self.listing.size_of(operand)], copy=False)
            kept = self.get(operand, x.dtype) if self.is_masked else None
            self.registers[operand] = x if kept is None else np.where(self.on, x, kept)

    def _calculate(self, op, modifiers, kind, target, *args):
        if "cc" in modifiers or op in ("addc", "subc", "madc"):
            return self._with_carry(op, modifiers, UNSIGNED[TYPES[kind].itemsize], target, args)
        if kind in PAIRS:
            halves = [self.get(x, kind).view(TYPES[PAIRS[kind]]) for x in args]
            return self.put(target, calculate(op, modifiers, PAIRS[kind], halves).view(TYPES[kind]))
        kinds = [kind, "u32" if op in ("shl", "shr") else kind, kind]
        kinds[2] = f"{kind[0]}{2 * int(kind[1:])}" if "wide" in modifiers else kind
        return self.put(target, calculate(op, modifiers, kind, list(map(self.get, args, kinds))))

    def _with_carry(self, op, modifiers, dtype, target, args):
        x, *others, y = (self.get(arg, dtype).astype(object) for arg in args)
        limit = 256**dtype.itemsize
        carry = self.get("%carry", "pred").astype(object) * (op[-1] == "c")
        if others:
            x = x * others[0] // limit if "hi" in modifiers else x * others[0] % limit
        total = x - y - carry if op[:3] == "sub" else x + y + carry
        if "cc" in modifiers:
            self.put("%carry", (total // limit).astype(bool))
        self.put(target, (total % limit).astype(dtype))

    def do_cvt(self, modifiers, types, target, *args):
        new, old = types
        parts = [converted(self.get(x, old), old, PAIRS.get(new, new), modifiers) for x in args]
        self.put(target, np.stack(parts[::-1], 1).view(TYPES[new])[:, 0])

    def do_setp(self, modifiers, types, targets, a, b, other=None):
        (kind,) = types
        numbers = (self.get(x, kind).view(TYPES[PAIRS.get(kind, kind)]) for x in (a, b))
        holds = compared(modifiers[0], *numbers)
        results = (holds[::2], holds[1::2]) if kind in PAIRS else (holds, ~holds)
        for target, x in zip(targets.split("|"), results, strict=False):
            x = calculate(modifiers[1], (), "pred", [x, self.get(other, "pred")]) if other else x
            self.put(target.strip(), x)

    def do_selp(self, modifiers, types, target, a, b, which):
        bits = UNSIGNED[TYPES[types[0]].itemsize]
        self.put(target, np.where(self.get(which, "pred"), self.get(a, bits), self.get(b, bits)))

    def do_bfe(self, modifiers, types, target, x, *field):
        x = self.get(x, types[0])
        start, length = (self.get(n, "u32").astype(x.dtype) for n in field)
        spare = 8 * x.itemsize - np.minimum(length, 8 * x.itemsize - start)
        self.put(target, x << spare - start >> spare)

    def do_bfi(self, modifiers, types, target, new, old, *field):
        new, old = self.get(new, types[0]), self.get(old, types[0])
        start, length = (self.get(n, "u32").astype(new.dtype) for n in field)
        mask = (1 << length) - 1 << start
        self.put(target, old & ~mask | new << start & mask)

    def do_shf(self, modifiers, types, target, low, high, by):
        both, by = self.get(f"{{{low}, {high}}}", "u64"), self.get(by, "u32")
        by = by % 32 if "wrap" in modifiers else np.minimum(by, 32)
        self.put(target, (both << by >> 32 if "l" in modifiers else both >> by).astype(np.uint32))

    def do_prmt(self, modifiers, types, target, low, high, selector):
        assert modifiers == types
        pool = np.stack([self.get(low, "u32"), self.get(high, "u32")], 1).view(np.uint8)
        digits = self.get(selector, "u32")[:, None] >> 4 * np.arange(4)
        chosen = np.take_along_axis(pool, digits & 7, 1)
        self.put(target, np.where(digits & 8, (chosen >> 7) * 255, chosen).view(np.uint32)[:, 0])

    def _who(self, threads):
        return self.block[threads, None], self.phase[threads, None], self.thread[threads, None]

    def _places(self, space, address, size, on):
        """For each memory that the threads reach: it, those threads, and the bytes of each."""
        base, _, offset = address[1:-1].replace(" ", "").partition("+")
        threads = np.flatnonzero(on)
        at = self.get(base, "s64")[threads] + int(offset or 0)
        if space == "local":
            return [(None, threads, at[:, None] + np.arange(size))]
        if (at % size).any():
            raise Finding("a misaligned access")
        if space == "shared":
            at = at % 2**32 - _SHARED_START
            if ((at < 0) | (at + size > self.shared_bytes)).any():
                raise Finding("a stray access to shared memory")
            at += self.slot[threads] * self.shared_bytes
            return [(self.shared, threads, at[:, None] + np.arange(size))]
        numbers, at = np.divmod(at, 1 << _ARRAY_BITS)
        found = []
        for number in np.unique(numbers).tolist():
            memory, mine = self.bound.get(number), numbers == number
            if not memory or at[mine].max() + size > len(memory.data):
                raise Finding("a stray access to global memory")
            found.append((memory, threads[mine], at[mine, None] + np.arange(size)))
        return found

    def _read(self, space, address, size, on):
        data = np.zeros((self.count, size), np.uint8)
        for memory, threads, cells in self._places(space, address, size, on):
            if memory:
                data[threads] = memory.read(cells, self._who(threads))
            else:
                data[threads] = self.local[threads[:, None], cells]
        return data

    def do_ld(self, modifiers, types, targets, address):
        if any(word.startswith("param") for word in modifiers):
            number = self.listing.parameters.index(address[1:-1].strip()) + 1
            self.put(targets, np.full(self.count, number << _ARRAY_BITS, np.uint64))
            return
        names, dtype = members(targets), TYPES[types[0]]
        data = self._read(_space(modifiers), address, dtype.itemsize * len(names), self.on)
        for name, x in zip(names, data.view(dtype).T, strict=True):
            self.put(name, x.copy())

    def do_st(self, modifiers, types, address, values):
        data = np.stack([self.get(x, types[0]) for x in members(values)], 1).view(np.uint8)
        space = _space(modifiers)
        for memory, threads, cells in self._places(space, address, data.shape[1], self.on):
            if memory:
                memory.write(cells, self._who(threads), data[threads])
            else:
                self.local[threads[:, None], cells] = data[threads]

    def do_cvta(self, modifiers, types, target, address):
        x, start = self.get(address, "u64"), _GENERIC[_space(modifiers)]
        self.put(target, x - start if "to" in modifiers else x + start)

    def do_bind(self, modifiers, types, position, pointer):
        self.bound[int(self.get(pointer, "u64")[0]) >> _ARRAY_BITS] = self.arrays[int(position)]

    def do_cp(self, modifiers, types, target=None, source=None, size=None, wanted=None):
        if modifiers == ["async", "wait_all"]:
            for threads, cells, data, is_pending in self.copies:
                mine = is_pending & self.on[threads]
                self.shared.land(cells[mine], self._who(threads[mine]), data[mine])
                is_pending &= ~mine
            self.copies = [copy for copy in self.copies if copy[-1].any()]
            return
        wanted, size = self.get(wanted or size, "u32"), int(size, 0)
        assert np.isin(wanted[self.on], (0, size)).all() and size in (4, 8, 16)
        data = self._read("global", source, size, self.on & (wanted > 0))
        ((_, threads, cells),) = self._places("shared", target, size, self.on)
        self.shared.expect(cells, self._who(threads))
        self.copies.append((threads, cells, data[threads], np.ones(len(threads), bool)))

    def do_bar(self, modifiers, types, which):
        # A warp's barrier is given no credit, which can only add findings.
        if "warp" not in modifiers:
            assert which == "0"
            self.phase += self.on

    def do_fence(self, *_):
        pass

    do_barrier, do_griddepcontrol, do_pmevent = do_bar, do_fence, do_fence

    def do_elect(self, modifiers, types, targets, _):
        self.put(targets.partition("|")[2], self.thread % WARP == 0)

    def do_shfl(self, modifiers, types, targets, x, other, last, _):
        assert (self.get(last, "u32") == WARP - 1).all()
        everyone, other = np.arange(self.count), self.get(other, "s32") % WARP
        source = {"bfly": everyone ^ other, "idx": everyone & -WARP | other}[modifiers[1]]
        self.put(targets.partition("|")[0], self.get(x, "u32")[source])

    def do_ldmatrix(self, modifiers, types, targets, address):
        # Lane 8m + r names row r of matrix m. Lane 4r + c gets word c of row r of each matrix.
        assert "x4" in modifiers
        rows = self._read("shared", address, 16, self.on).view(np.uint16).reshape(-1, 4, 8, 8)
        rows = rows.swapaxes(2, 3) if "trans" in modifiers else rows
        for k, target in enumerate(members(targets)):
            self.put(target, rows[:, k].flatten().view(np.uint32))

    def do_mma(self, modifiers, types, targets, a, b, c):
        dtype = TYPES[types[1]]
        each, (row, word) = 4 // dtype.itemsize, np.divmod(self.thread % WARP, 4)
        assert modifiers[2:5] == [f"m16n8k{8 * each}", "row", "col"]
        warp = np.arange(self.count) // WARP

        def factor(registers, halves):
            """Register `k` has a word of the `k % halves`th eight rows, and of half the depth."""
            matrix = np.zeros((self.count // WARP, 8 * halves, 8, each))
            for k, name in enumerate(members(registers)):
                numbers = np.ascontiguousarray(self.get(name, "u32")).view(dtype).reshape(-1, each)
                matrix[warp, row + 8 * (k % halves), word + 4 * (k // halves)] = numbers
            return matrix.reshape(len(matrix), 8 * halves, -1)

        product = np.einsum("wmk,wnk->wmn", factor(a, 2), factor(b, 1))
        sums = [
            product[warp, row + 8 * (k // 2), 2 * word + k % 2] + self.get(name, types[3])
            for k, name in enumerate(members(c))
        ]
        for target, x in zip(members(targets), sums, strict=True):
            self.put(
                target, (x.astype(np.int64) if types[0] == "s32" else x).astype(TYPES[types[0]])
            )


def _space(modifiers):
    return next(
        (s for s in ("shared", "local") if any(m.startswith(s) for m in modifiers)), "global"
    )
