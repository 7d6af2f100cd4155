"""What a chat adds to a completion: turns, tools and reasoning, both ways. No JAX."""
