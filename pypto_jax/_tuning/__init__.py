"""Estimates of a call, and the search for its fastest form."""
