"""A kernel's PTX, as a list of instructions. This folder follows NVIDIA's PTX manual."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
# Two numbers in one register, with the type of each.
PAIRS = {f"{name}x2": name for name in ("f16", "bf16", "f32", "u16", "s16")}
TYPES |= {pair: UNSIGNED[2 * TYPES[name].itemsize] for pair, name in PAIRS.items()}


class Instruction(NamedTuple):
    """`@guard op.modifier.type args;`. The modifiers include the types."""

    guard: str | None
    op: str
    modifiers: list[str]
    types: list[str]
    args: list[str]
    text: str


def operands(text):
    return [x.strip() for x in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", text)]


def members(vector):
    return operands(vector.strip("{}"))


class Listing:
    """`tables` are the constant arrays, and `shared` and `local` name memory of those spaces."""

    def __init__(self, text):
        text = re.sub(r"//.*|^\s*\.(loc|file|pragma)\b.*", "", text, flags=re.M)
        head, _, entry = text.partition(".entry")
        table = r"\.(?:global|const) \.align \d+ \.(\w+) (\S+?)\[\d+\] = \{([^}]*)\}"
        self.tables = {
            name: np.array(list(map(int, numbers.split(","))), TYPES[kind]).view(np.uint8)
            for kind, name, numbers in re.findall(table, head)
        }
        self.shared = re.findall(r"\.shared \.align \d+ \.b8 ([^\s\[;]+)", text)
        self.parameters = re.findall(r"\.param [^,)]*?([\w$]+)\s*[,)]", entry[: entry.find("{")])
        self.code, self.labels, self.local, self._registers = [], {}, {}, {}
        for statement in entry.partition("{")[2].partition(".section")[0].split(";"):
            self._add(statement)

    def _add(self, text):
        text = text.strip().lstrip("{} \t\n")
        if label := re.match(r"([$\w]+):(?!:)", text):
            self.labels[label[1]] = len(self.code)
            self._add(text[label.end() :])
        elif array := re.match(r"\.local.*\s(\S+)\[(\d+)\]", text):
            self.local[array[1]] = int(array[2])
        elif declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S):
            names = (name.strip().partition("<")[0] for name in declared[2].split(","))
            self._registers |= dict.fromkeys(names, TYPES[declared[1]].itemsize)
        elif text and text[0] != ".":
            guard, name, args = re.match(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
            op, *modifiers = name.split(".")
            types = [word for word in modifiers if word in TYPES]
            shown = " ".join(text.split())
            self.code.append(Instruction(guard, op, modifiers, types, operands(args), shown))

    def size_of(self, register):
        return self._registers.get(register) or self._registers[register.rstrip("0123456789")]
