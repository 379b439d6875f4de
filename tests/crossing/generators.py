"""Random kernel bodies, as source that runs both on Tensors and on NumPy arrays."""

import atexit
import functools
import importlib.util
import pathlib
import random
import re
import shutil
import tempfile

# I, F and B stand for an int, a float and a bool. The first rule of each ends the expansion.
GRAMMAR = {
    "I": [
        "n",
        *("(I + K)", "(I - K)", "(K - I)", "(I * K)", "(I * I)", "(I // K)", "(I % K)", "(-I)"),
        *("abs(I)", "min(I, K)", "max(I, I)", "(I if B else K)", "(B + K)", "sum([I, K])"),
        *("math.ceil(F)", "math.floor(F)", "round(F)", "int(F)", "math.trunc(F)", "round(I, -1)"),
        *("math.ceil(I / K)", "math.floor(I / K)", "divmod(I, K)[0]", "divmod(K, n)[1]"),
        *("(I & K)", "(K | I)", "(I ^ n)", "(I << 2)", "(I >> 1)", "(~I)", "(I ** 2)"),
        *("(2 ** (I % 5))", "(I).bit_length()", "hash(I)", "math.gcd(I, 12)", "len(range(n))"),
        *("len(str(I))", "len(f'{I:03d}')", "len(str(B))", "len(repr(F))", "len([0] * n)"),
        *("{3: K, 12: 1}.get(I, 0)", "{n: K}[n + 0]", "[4, 5, 6][I % 3]", "sorted([I, K])[0]"),
        *("int(np.minimum(I, K))", "int(np.prod(x.shape))", "int(np.arange(n).sum())"),
        *("(I * 6364136223846793005 % 11)", "int(np.uint8(200) + n % 50)", "math.prod(x.shape)"),
    ],
    "F": [
        "(n * R)",
        *("(I * R)", "(I / K)", "(K / n)", "(R / n)", "(F + I)", "(F * R)", "(R - F)", "(-F)"),
        *("float(I)", "math.sqrt(n)", "(n ** R)", "(F // K)", "(I % R)", "abs(F)", "round(F, 1)"),
        *("min(F, I)", "max(I, R)", "(F if B else R)", "float(np.log2(n))"),
        "float(np.float32(R) * I)",
    ],
    "B": [
        "(n > K)",
        *("(I > 100)", "(I <= F)", "(F < I)", "(I == I)", "(I != F)", "(K < I <= 40)", "(not I)"),
        *("(B and B)", "(B or B)", "(B & B)", "(I in (3, 12))", "(I in range(2, 40, 5))"),
        *("bool(I % 2)", "(B is True)", "isinstance(I, int)", "isinstance(F, float)"),
        *("(type(I) is int)", "(n / K).is_integer()", "(x.shape == (12, 16))", "np.isscalar(I)"),
    ],
}
RULES = [rule for rules in GRAMMAR.values() for rule in rules]
CONSTANTS = {"K": ["2", "3", "8", "10"], "R": ["0.3", "0.1", "0.5", "1.0", "0.7"]}
STATEMENTS = [
    "count = I",
    "limit = F",
    "limit = I",
    "factor = F",
    "factor = I",
    "if B:\n        steps.append('double')",
    "if B:\n        notes['factor'] = F\n    else:\n        count = I",
    "if B:\n        seen.add(K)",
    "factor = (B and next(draws)) + next(draws)",
    "for _ in loop(n - K):\n        factor = R",
    "for i in loop(n):\n        if i >= 50 + K:\n            steps.append('double')",
    "match n:\n        case 3:\n            factor = F\n        case int():\n            count = I",
    "while count > K:\n        count //= 2",
]
ON_SIZES = """
import itertools, math
import numpy as np

def body(x, w, out, loop):
    n = count = limit = x.shape[0]
    factor, steps, notes, seen, draws = 1, [], {{}}, set(), itertools.count(2)
    {}
    factor = notes.get("factor", factor)
    out[0:1] = x[0:1] * 1
    for i in loop(min(count, n)):
        if i < limit:
            out[i : i + 1] = x[i : i + 1] * factor * (1 + len(steps) + len(seen))
"""

# Each changes `t`, a tile of rows, and keeps the rows apart.
TILE_STEPS = [
    "t = t * R",
    "t = t + w[2:3]",
    "t = t - ops.amax(t, -1, keepdim=True)",
    "t = ops.tanh(t) * ops.sum(t * t, -1, keepdim=True) / 16",
    "t = t / x.shape[0]",
    "t = t * (R / x.shape[0])",
    "if row % K == 0:\n            t = t + 1.0",
    "if row + K >= x.shape[0]:\n            t = t * R",
    "for _ in loop(K):\n            t[:] = t * R + 0.5",
]
ON_TILES = """
def body(x, w, out, loop, ops):
    for row in loop(0, x.shape[0], {0}):
        t = x[row : row + {0}] * 1.0
        {1}
        out[row : row + {0}] = t
"""


def _expanded(text, rng, depth):
    def replacement(word):
        if word in CONSTANTS:
            return rng.choice(CONSTANTS[word])
        if word not in GRAMMAR:
            return word
        rule = rng.choice(GRAMMAR[word]) if depth else GRAMMAR[word][0]
        return _expanded(rule, rng, max(depth - 1, 0))

    return "".join(map(replacement, re.split(r"(\w+)", text)))


@functools.cache
def _folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return pathlib.Path(folder)


@functools.cache
def _imported(name, source):
    """From a file, since a kernel's branches need its source."""
    path = _folder() / f"{name}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.body


def on_sizes(seed):
    """A body that computes with its number of rows in Python. Odd seeds take the rules in turn."""
    rng = random.Random(seed)
    chosen = rng.sample(STATEMENTS, 2)
    lines = [_expanded(line, rng, rng.choice([0, 1, 1, 2, 3])) for line in chosen]
    if seed % 2:
        lines = [_expanded(f"factor = 1 + {RULES[seed // 2 % len(RULES)]}", rng, 0)]
    return _imported(f"on_sizes_{seed}", ON_SIZES.format("\n    ".join(lines)))


def on_tiles(seed):
    """A loop over tiles of rows, with a ragged end."""
    rng = random.Random(seed)
    lines = [_expanded(line, rng, 0) for line in rng.choices(TILE_STEPS, k=3)]
    source = ON_TILES.format(rng.choice([1, 4, 8]), "\n        ".join(lines))
    return _imported(f"on_tiles_{seed}", source)


def on_scalars(seed):
    """A function of a size that means the same on ints and on TIK's Scalars."""
    rng, text = random.Random(seed), "n"
    for _ in range(3):
        step = rng.choice(["({} + K)", "({} * K)", "({} // K)", "({} % K)", "({} * n)", "({} + n)"])
        text = _expanded(step.format(text), rng, 0)
    return eval(f"lambda n: {text}")
