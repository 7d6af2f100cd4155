class CheckpointError(Exception):
    """A model cannot be fetched, converted or opened. The message gives the cause and the cure."""
