"""PyPTO's operations, one family to a module."""

__all__: list[str] = []
