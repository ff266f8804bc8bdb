"""Local-DP compressors. Private: not part of the public API."""
