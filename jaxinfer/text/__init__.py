"""Between text and tokens. Nothing here imports JAX."""
