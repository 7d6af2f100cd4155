"""Who runs in each step, and in which pages. Nothing here imports JAX."""
