"""Checking a claimed ε. Private: not part of the public API."""
