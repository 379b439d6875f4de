"""Assertions about kernels, for the tests of those who write them."""
