"""The device side of the engine: memory, compiled programs and sampling."""
