"""A model of how long a kernel takes on the chip."""
