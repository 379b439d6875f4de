"""Reverse-mode differentiation of a Program, into another Program."""
