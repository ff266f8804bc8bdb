"""Compressors side by side. Private: not part of the public API."""
