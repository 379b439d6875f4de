"""The Program as a pure jaxpr."""
