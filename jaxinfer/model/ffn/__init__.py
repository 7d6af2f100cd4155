"""The feed-forward parts of a layer."""
