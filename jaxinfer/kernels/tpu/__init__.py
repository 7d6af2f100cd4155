"""The tuned TPU path."""
