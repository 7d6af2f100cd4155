"""From prompts, chats and images to checked requests. No JAX."""
