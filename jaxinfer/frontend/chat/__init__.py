"""Chat templates, tools and reasoning: into the prompt, and out of the reply."""
