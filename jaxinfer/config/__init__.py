"""Engine options and sampling parameters, with their checks. No JAX."""
