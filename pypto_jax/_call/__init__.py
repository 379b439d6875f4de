"""Calling a recorded Program: arguments, caching, donation and transformations."""
