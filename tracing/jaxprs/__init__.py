"""JAX's unstable corners, and what is known about its primitives."""
