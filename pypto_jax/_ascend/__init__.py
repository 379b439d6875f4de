"""The Ascend chips as data."""
