"""What can go wrong. Each message gives the cause and the cure."""


class RequestError(ValueError):
    """A request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class StartupError(ValueError):
    """The engine cannot start with these settings on this machine."""


class EngineError(RuntimeError):
    """An admitted request could not be finished."""


class BackendUnavailable(Exception):
    """This machine lacks what a tuned backend needs. The portable one can serve instead."""
