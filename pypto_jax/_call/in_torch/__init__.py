"""Kernels as torch operators. Importing any module here imports torch."""
