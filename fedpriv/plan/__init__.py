"""From a config to the frozen plan. Private: not part of the public API."""
