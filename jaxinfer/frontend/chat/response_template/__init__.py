"""A checkpoint's own description of its replies, read as transformers reads it."""
