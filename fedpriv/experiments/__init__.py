"""Sweeps, comparisons and audits. Private: not part of the public API."""
