"""Nodes learn together whether a handwritten digit is a 0, a 1 or a 2."""
