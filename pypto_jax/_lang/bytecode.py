"""Which names a function's bytecode loads, and what for. It needs no source.

A *chain* is a name with the attributes and constant subscripts that follow it:

    x * cfg.layers[0].scale    reads cfg, layers and scale, and hands on scale
    from_numpy(self.w)         wraps w: Python never sees its elements
    log.append(i), w.shape     read nothing that log or w holds
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

_STARTS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_CLASSDEREF", "LOAD_FROM")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_SKIPPED = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "KW_NAMES")
_WRAPPERS = ("from_numpy", "from_torch", "from_jax")
_VIEWS = ("detach", "numpy")
_BLIND = ("shape", "dtype", "ndim", "append", "extend")
# With any of these, a function may read attributes that it does not name.
_REFLECTIVE = {
    *("vars", "__dict__", "globals", "eval", "exec", "attrgetter", "methodcaller", "format_map"),
    *("asdict", "astuple", "state_dict", "children", "modules"),
    *("parameters", "named_parameters", "buffers", "named_buffers"),
}


@dataclass
class Names:
    """What is `used` may be indexed or wrapped, what is `looked_into` read by Python, and what is
    `handed_on` goes somewhere whole. The `probed` attributes may be absent."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    looked_into: set[str] = field(default_factory=set)
    handed_on: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)
    probed: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    is_reflective: bool = False

    def note_read(self, chain: list[str]) -> None:
        self.used.update(chain)
        self.looked_into.update(chain)
        self.handed_on.update(chain[-1:])

    def add(self, other: Names) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) | value)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=4096)
def names_of(code: types.CodeType) -> Names:
    """Of the function, and of those that are defined inside it. The result is shared."""
    names = Names()
    for each in codes_in(code):
        ops = [op for op in dis.get_instructions(each) if op.opname not in _SKIPPED]
        _scan(ops, names)
        names.strings |= {text for text in each.co_consts if isinstance(text, str)}
        # A class pattern, as in `case Config(scale=s)`, names attributes in a tuple.
        names.is_reflective |= any(op.opname == "MATCH_CLASS" for op in ops)
    names.is_reflective |= not _REFLECTIVE.isdisjoint(names.globals | names.attributes)
    return names


def _scan(ops: list[dis.Instruction], names: Names) -> None:
    k, callee = 0, ""
    while k < len(ops):
        op, k = ops[k], k + 1
        if op.opname == "IMPORT_NAME":
            names.modules.add(op.argval)
        if not (op.opname.startswith(_STARTS) or op.opname in _ATTRIBUTES or "_LOAD_" in op.opname):
            callee = ""
            continue
        # From Python 3.13 on, one instruction may name two variables.
        *others, first = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        names.note_read(others)
        if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(first)
        chain, k = _chain(ops, k, first)
        names.attributes.update(chain[op.opname not in _ATTRIBUTES :])
        following = [(each.opname, each.argval) for each in ops[k : k + 3]]
        if callee in ("getattr", "hasattr"):
            is_constant = following[0][0] == "LOAD_CONST"
            names.is_reflective |= not is_constant
            chain += [following[0][1]] * is_constant
            names.probed.update(chain[-1:] * is_constant)
            names.attributes |= names.probed
        if len(chain) > 1 and chain[-1] in _BLIND:
            names.used.update(chain[:-2])
            names.note_read(chain[-1:])
        elif _only_counts(chain, following):
            names.counted.add(first)
        elif callee in _WRAPPERS and not others and _ends_call(following):
            names.used.update(chain)
        else:
            names.note_read(chain)
        callee = chain[-1]


def _chain(ops: list[dis.Instruction], k: int, first: str) -> tuple[list[str], int]:
    """Its names, and where it ends. An item goes by the name of its container."""
    chain = [first]
    while k + 1 < len(ops) and not ops[k].is_jump_target:
        op, after = ops[k], ops[k + 1]
        if op.opname in _ATTRIBUTES[:3]:
            is_view = op.argval in _VIEWS and (after.opname, after.argval) == ("CALL", 0)
            chain, k = [*chain, op.argval], k + 1 + is_view
        elif op.opname == "LOAD_CONST" and after.opname == "BINARY_SUBSCR":
            chain, k = [*chain, chain[-1]], k + 2
        else:
            break
    return chain, k


def _ends_call(following: list[tuple[str, object]]) -> bool:
    """Whether the chain was the only argument of a call, but for a name."""
    if following[0][0] == "LOAD_CONST" and isinstance(following[0][1], str):
        return following[1:2] == [("CALL", 2)]
    return following[0] == ("CALL", 1)


def _only_counts(chain: list[str], following: list[tuple[str, object]]) -> bool:
    """`n += 1`."""
    shape = [name.partition("_")[0] for name, _ in following]
    is_constant = following[0][0] in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_constant and shape[1:] == ["BINARY", "STORE"] and chain == [following[2][1]]


def stale_in_loop(frame: types.FrameType) -> list[str]:
    """The variables that the running `for` statement reads before it assigns them.

    One that only counts is left out. "enumerate" or "zip" is added if the loop is over one, and
    "for" if it is a comprehension's.
    """
    ops = list(dis.get_instructions(frame.f_code))
    head = next(op for op in reversed(ops) if op.offset <= frame.f_lasti)
    body = [op for op in ops if head.opname == "FOR_ITER" and head.offset < op.offset < head.argval]
    first: dict[str, str] = {}
    for op in (op for op in body if "FAST" in op.opname or "DEREF" in op.opname):
        verbs = (word for word in op.opname.split("_") if word in ("LOAD", "STORE"))
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        first = dict(zip(names, verbs, strict=False)) | first
    used = names_of(frame.f_code).used
    on_line = (op.argval for op in ops if op.positions and op.positions.lineno == frame.f_lineno)
    stale = [name for name, verb in first.items() if verb == "LOAD" and name in used]
    stale += ["for"] * any(op.opname in ("LIST_APPEND", "SET_ADD", "MAP_ADD") for op in body)
    return stale + [name for name in on_line if name in ("enumerate", "zip")]
