"""Pyro distributions over functions, and their files."""
