"""PTX's arithmetic, on arrays with an element for each thread."""

import numpy as np

from tests.kernels.gpu.ptx.syntax import TYPES, UNSIGNED

_FLOAT = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal},
    **{"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh},
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "copysign": lambda sign, x: np.copysign(x, sign),
}
_INTEGER = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "rem": np.fmod},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"min": np.minimum, "max": np.maximum},
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "popc": lambda x: np.bitwise_count(x).astype(np.uint32),
    "clz": lambda x: np.uint32([8 * x.itemsize - int(n).bit_length() for n in x]),
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_ORDERS |= {"gt": np.greater, "ge": np.greater_equal}
_ORDERS |= {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
# The relative and absolute errors of the approximate instructions, before they are rounded.
_ERRORS = {"lg2": (0, 2**-22), "sin": (0, 2**-21), "cos": (0, 2**-21), "tanh": (2**-11, 0)}
_ERRORS |= {"rcp": (2**-24, 0)} | dict.fromkeys(("div", "ex2", "rsqrt", "sqrt"), (2**-23, 0))


def is_float(kind):
    return kind[0] == "f" or kind == "bf16"


def calculate(op, modifiers, kind, args):
    if op == "mov":
        return args[0]
    if is_float(kind):
        return _of_floats(op, modifiers, TYPES[kind], args)
    x, bits = args[0], 8 * args[0].itemsize
    if op in ("mul", "mad"):
        product = _product(modifiers, *args[:2])
        return product + args[2] if op == "mad" else product
    if op in ("shl", "shr"):
        shift = np.left_shift if op == "shl" else np.right_shift
        return shift(x, np.minimum(args[1], bits).astype(x.dtype))
    return _INTEGER[op](*args)


def _product(modifiers, a, b):
    if "lo" in modifiers:
        return a * b
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object) >> 64) % 2**64).astype(np.uint64).view(a.dtype)
    whole = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    return whole if "wide" in modifiers else (whole >> 8 * a.itemsize).astype(a.dtype)


def _flushed(x, modifiers):
    if "ftz" not in modifiers:
        return x
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x).astype(x.dtype)


def _of_floats(op, modifiers, dtype, args):
    x, *others = (_flushed(arg, modifiers).astype(np.float64) for arg in args)
    if op in ("min", "max"):
        choose = getattr(np, f"{op}imum" if "NaN" in modifiers else f"f{op}")
        for y in others:
            zero = np.copysign(0, choose(np.copysign(1, x), np.copysign(1, y)))
            x = np.where((x == 0) & (y == 0), zero, choose(x, y))
    else:
        x = _FLOAT[op](x, *others)
    if "approx" in modifiers or "full" in modifiers:
        x = _approximated(x, *_ERRORS[op])
    return _flushed(rounded(x, dtype, modifiers), modifiers)


def _approximated(x, relative, absolute):
    """Wrong by as much as the manual allows, in either direction. Powers of two stay exact."""
    sign = np.where(np.bitwise_count(x.view(np.uint64)) % 2, 1, -1)
    is_special = ~np.isfinite(x) | np.isin(abs(np.frexp(x)[0]), (0, 0.5))
    return np.where(is_special, x, x + sign * (relative * x + absolute))


def rounded(exact, dtype, modifiers):
    exact = np.clip(np.nan_to_num(exact), 0, 1) if "sat" in modifiers else exact
    x = exact.astype(dtype)
    for mode, is_past, end in (
        ("rz", abs(x) > abs(exact), 0),
        ("rm", x > exact, -np.inf),
        ("rp", x < exact, np.inf),
    ):
        x = np.where(is_past, np.nextafter(x, dtype.type(end)), x) if mode in modifiers else x
    bits = UNSIGNED[dtype.itemsize]  # A device has one NaN.
    return np.where(x != x, bits.type(np.iinfo(bits).max >> 1), x.view(bits)).view(dtype)


def converted(x, source, target, modifiers):
    dtype = TYPES[target]
    if not is_float(source) and not is_float(target):
        return x.astype(dtype)
    x = (_flushed(x, modifiers) if is_float(source) else x).astype(np.float64)
    x = next((whole(x) for mode, whole in _TO_INTEGER.items() if mode in modifiers), x)
    if is_float(target):
        return rounded(x, dtype, modifiers)
    return np.clip(np.nan_to_num(x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def compared(how, a, b):
    is_unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return is_unordered == (how == "nan")
    holds = _ORDERS[how[:2]](a, b)
    return holds | is_unordered if how[2:] == "u" else holds & ~is_unordered
