"""Generated programs, against a plain NumPy reading of the address formulas."""

import collections
import operator
import random

import numpy as np
import pytest

from tests.pypto_jax.tik.bench import Bench, blocks

SIZE = 4096
# `base + sum(step * loop variable)`, as an immediate, a Scalar, or a Scalar loaded from data.
Number = collections.namedtuple("Number", "base steps form")
FORMULAS = {
    "vadd": operator.add,
    "vsub": operator.sub,
    "vmax": max,
    "vadds": operator.add,
    "vector_dup": lambda x: x,
}


class Generator:
    def __init__(self, seed, dtype):
        self.random, self.block = random.Random(seed), 32 // np.dtype(dtype).itemsize

    def number(self, choices, depth=0, unit=1):
        pick = self.random.choice
        steps = [pick([0, 0, 1, 8]) * unit for _ in range(depth)]
        return Number(pick(choices) * unit, steps, pick(["immediate"] * 4 + ["scalar", "data"]))

    def address(self, depth, tensors=("a", "a", "b")):
        name = self.random.choice(tensors)
        unit = 1 if name == "gm" else self.block
        return name, self.number([0, 0, 1, 2, 8, 9, 16], depth, unit)

    def vector(self, depth):
        name, lanes = self.random.choice([*FORMULAS]), 8 * self.block
        word = self.random.getrandbits(self.random.choice([5, lanes])) | 2
        mask = self.random.choice(
            [self.number([lanes]), self.number(range(1, lanes)), [word >> 64, word % 2**64]]
        )
        count = {"vector_dup": 1, "vadds": 2}.get(name, 3)
        operands = [
            (self.address(depth), self.number([1, 1, 1, 0, 2]), self.number([8, 8, 8, 0, 1, 9]))
            for _ in range(count)
        ]
        if count > 1 and self.random.random() < 0.4:
            operands[-1] = operands[0]
        return name, mask, self.number([1, 2, 3]), operands, self.number(range(-9, 9), depth)

    def move(self, depth):
        dst, src = self.random.choice([("a", "gm"), ("gm", "b"), ("a", "a"), ("b", "a")])
        sizes = [self.number(c) for c in ([1, 1, 2, 3], [1, 2, 7], [0, 0, 1, 5], [0, 0, 2])]
        return "move", self.address(depth, [dst]), self.address(depth, [src]), sizes

    def statements(self, count, depth=0):
        return [self.statement(depth) for _ in range(count)]

    def statement(self, depth):
        kind = self.random.random()
        if kind < 0.2 and not depth and self.random.random() < 0.5:
            last = ("move", self.address(1, ["gm"]), self.address(1), self.move(1)[3])
            body = [self.vector(1), self.move(1), self.vector(1), last]
            return "cores", Number(3, [], "immediate"), body
        if kind < 0.2 and depth < 2:
            return "loop", self.number([0, 2, 3]), self.statements(3, depth + 1)
        if kind > 0.9 and not depth:
            return "unrolled", Number(12, [], "immediate"), [self.vector(1), self.move(1)]
        if kind < 0.35 and depth:
            jump = self.random.choice([[], [], [("break",)], [("continue",)]])
            arms = [self.vector(depth), *jump], [self.move(depth)]
            return "if", self.number([0, 1], depth), *arms
        return self.move(depth) if kind < 0.55 else self.vector(depth)


def interpret(program, memory, loops=()):
    """Returns the jump that ended the block, if any."""
    block = 32 // memory["a"].itemsize

    def value(number):
        return number.base + sum(map(operator.mul, number.steps, loops))

    for name, *args in program:
        if name in ("break", "continue"):
            return name
        if name == "cores":
            for core in range(value(args[0])):
                own = {key: x if key == "gm" else x.copy() for key, x in memory.items()}
                interpret(args[1], own, (core,))
        elif name in ("loop", "unrolled"):
            for i in range(value(args[0])):
                if interpret(args[1], memory, (*loops, i)) == "break":
                    break
        elif name == "if":
            if jump := interpret(args[1] if value(args[0]) % 2 else args[2], memory, loops):
                return jump
        elif name == "move":
            (dst, to), (src, at), sizes = args
            nburst, burst, src_gap, dst_gap = map(value, sizes)
            for n in range(nburst):
                data = memory[src][value(at) + n * (burst + src_gap) * block :][: burst * block]
                memory[dst][value(to) + n * (burst + dst_gap) * block :][: len(data)] = data.copy()
        else:
            mask, repeats, operands, scalar = args
            on = mask[0] << 64 | mask[1] if isinstance(mask, list) else 2 ** value(mask) - 1
            lanes = [j for j in range(8 * block) if on >> j & 1]
            least = int(name == "vector_dup")  # Its block stride of 0 acts as 1.
            steps = [(value(x[0][1]), max(value(x[1]), least), value(x[2])) for x in operands]
            for r in range(value(repeats)):
                places = [
                    [at + (r * rep + j // block * blk) * block + j % block for j in lanes]
                    for at, blk, rep in steps
                ]
                tensors = [memory[operand[0][0]] for operand in operands]
                sources = [x[at].tolist() for x, at in zip(tensors[1:], places[1:], strict=True)]
                sources += [[value(scalar)] * len(lanes)] * (len(operands) < 3)
                for at, result in zip(places[0], map(FORMULAS[name], *sources), strict=True):
                    tensors[0][at] = np.int64(result).astype(tensors[0].dtype)
    return None


def record(t, program, tensors, zero, loops=()):
    def value(number):
        total = number.base + sum(map(operator.mul, number.steps, loops))
        if number.form == "immediate":
            return total
        return t.Scalar("int32", init_value=total + zero if number.form == "data" else total)

    def address(name, offset):
        return tensors[name][value(offset)]

    for name, *args in program:
        if name in ("break", "continue"):
            getattr(t, f"tik_{name}")()
        elif name == "unrolled":
            for i in range(value(args[0])):
                record(t, args[1], tensors, zero, (*loops, i))
        elif name == "cores":
            with t.for_range(0, value(args[0]), block_num=value(args[0])) as core:
                own = {key: t.new(tensors[key].dtype, SIZE) for key in "ab"}
                for key, x in own.items():
                    t.data_move(x, tensors[key], 0, 1, blocks(x), 0, 0)
                record(t, args[1], tensors | own, zero, (core,))
        elif name == "loop":
            with t.for_range(0, value(args[0])) as i:
                record(t, args[1], tensors, zero, (*loops, i))
        elif name == "if":
            with t.if_scope(value(args[0]) % 2 == 1):
                record(t, args[1], tensors, zero, loops)
            with t.else_scope():
                record(t, args[2], tensors, zero, loops)
        elif name == "move":
            t.data_move(address(*args[0]), address(*args[1]), 0, *map(value, args[2]))
        else:
            mask, repeats, operands, scalar = args
            if not isinstance(mask, list):
                mask = value(mask)
            elif mask[1] % 2:
                mask = [t.Scalar("uint64", init_value=zero + word) for word in mask]
            addresses = [address(*operand[0]) for operand in operands]
            strides = [value(operand[k]) for k in (1, 2) for operand in operands]
            scalars = [value(scalar)] * (len(operands) < 3)
            getattr(t, name)(mask, *addresses, *scalars, value(repeats), *strides)


def check(seed):
    dtype = ("int32", "int16")[seed % 2]
    program, t = Generator(seed, dtype).statements(6), Bench()
    rng = np.random.default_rng(seed)
    memory = {name: rng.integers(-999, 999, SIZE, dtype) for name in ("a", "b", "gm")}
    tensors = {name: (t.gm if name == "gm" else t.put)(x.copy()) for name, x in memory.items()}
    record(t, program, tensors, t.unknown(0))
    interpret(program, memory)
    # What is not returned leaves work whose result is unused.
    for name in (tensors, ["gm"], ["gm", "a"])[seed % 3]:
        t.expect(tensors[name], memory[name])
    t.verify()


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 100))
def test_many_generated_programs(seed):
    check(seed)
