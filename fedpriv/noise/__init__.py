"""Correlated Gaussian noise, and the samplers. Private: not part of the public API."""
