"""Structured output, through llguidance. A user's grammar only ever runs in a worker process."""
