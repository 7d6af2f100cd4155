"""Structured output, through llguidance."""
