"""The recorded Program, its analyses, and its replay into a jaxpr. Internal."""
