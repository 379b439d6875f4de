"""Checked runs: a Program is rewritten to keep shadow state and a table of findings."""
