"""Grids of runs. Private: not part of the public API."""
