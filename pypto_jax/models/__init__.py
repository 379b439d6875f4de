"""Whole models whose arithmetic is all in the library's kernels."""
