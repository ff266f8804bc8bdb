"""Forming sums on nodes, masking them, and adding them up."""
