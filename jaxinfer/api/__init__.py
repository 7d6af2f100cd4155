"""The offline API: `LLM` and what it returns."""
