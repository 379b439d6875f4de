"""Assertions about kernels, for the tests of those who write them."""

from .._call.empties import marking_empty
from ._fits import assert_fits
from ._gradients import assert_gradient_matches
from ._intermediates import assert_intermediates
from ._matches import assert_matches
from ._promises import assert_in_place, assert_output_shapes

__all__ = [
    "assert_fits",
    "assert_gradient_matches",
    "assert_in_place",
    "assert_intermediates",
    "assert_matches",
    "assert_output_shapes",
    "marking_empty",
]
