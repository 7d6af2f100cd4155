"""The Python API: `LLM`, `AsyncLLM`, and what they take and return."""
