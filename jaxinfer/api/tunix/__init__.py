"""A rollout engine for Tunix. Only this package imports it."""
