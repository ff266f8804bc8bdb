"""The job that repairs a model's probabilities. Private: not part of the public API."""
