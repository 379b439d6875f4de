"""PyPTO's run-time interface."""

import jax


def _device_synchronize() -> None:
    """Wait for what kernels print. Their results can always be read at once."""
    jax.effects_barrier()
