from typing import Any


class CheckpointError(Exception):
    """A model cannot be fetched, converted or opened. The message gives the cause and the cure."""


class DamagedCheckpoint(CheckpointError):
    """The checkpoint at `path` is not as it was written."""

    def __init__(self, path: Any, cause: str, found_by_all_hosts: bool = False) -> None:
        super().__init__(path, cause, found_by_all_hosts)  # so that it can be pickled
        self.path = path
        self.cause = cause
        self.found_by_all_hosts = found_by_all_hosts

    def __str__(self) -> str:
        return (
            f"{self.path} is damaged: {self.cause}. "
            "Copy it again, or delete it and convert the model again."
        )


class WriteError(CheckpointError):
    """A folder has no room, or may not be written."""


def reason_of(error: Exception) -> str:
    """Of an error from Orbax or TensorStore, which wrap their causes and run to many lines."""
    return str(error.__cause__ or error).partition("\n")[0][:300]
