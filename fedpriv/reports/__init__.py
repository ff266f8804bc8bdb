"""Pages and plots. Private: not part of the public API."""
