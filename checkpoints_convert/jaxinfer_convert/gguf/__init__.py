"""GGUF files as a source. docs/gguf.md describes what is read.

Only `finding` and `names` are imported for a model that is converted already.
"""
