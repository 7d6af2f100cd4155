"""The portable path: plain XLA, for any platform."""
