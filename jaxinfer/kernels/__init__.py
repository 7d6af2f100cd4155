"""An interface for each operation, and its backends for each platform."""
