"""Rewrites of a Program that keep its results. `optimise` runs them."""
