"""From the pictures of a chat to tiles for the vision tower. No JAX."""
