"""The kinds of JAX primitive, by name."""

from __future__ import annotations

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil
    clamp clz convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor fma ge gt integer_pow is_finite keep_apart keep_flushed keep_half
    keep_hidden keep_opaque keep_quotient keep_result le le_to lgamma log log1p log2 logistic lt
    lt_to max min mul mulhi ne neg nextafter not one_minus_square or population_count pow
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
# These change only the shape in which lanes are seen.
RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
# These only move lanes. Each has this many leading operands that are data, or None for all.
MOVES: dict[str, int | None] = {
    **dict.fromkeys((*RESHAPES, "dynamic_slice", "rev", "slice", "split", "transpose"), 1),
    **dict.fromkeys(("concatenate", "copy", "pad", "stack", "tile", "unstack"), None),
    "dynamic_update_slice": 2,
}
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
