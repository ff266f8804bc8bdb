"""The run folder, and prediction. Private: not part of the public API."""
