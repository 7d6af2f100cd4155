"""Which sequences run in each step, and where their KV is cached. No JAX."""
