"""The step loop, its client, and what turns sampled tokens into outputs. No JAX."""
