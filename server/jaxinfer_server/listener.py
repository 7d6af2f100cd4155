"""The listening socket. It opens before anything is loaded, so that a taken port fails at once."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxinfer.errors import StartupError

BACKLOG = 2048


@contextmanager
def listening(host: str, port: int, uds: str | None = None) -> Iterator[socket.socket]:
    family = socket.AF_UNIX if uds else socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as sock:
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if uds:
                _remove_if_stale(Path(uds))
            sock.bind(uds or (host.strip("[]"), port))
            sock.listen(BACKLOG)
        except (OSError, OverflowError, TypeError) as error:
            where, flags = (uds, "--uds") if uds else (f"{host}:{port}", "--host or --port")
            raise StartupError(
                f"Cannot listen on {where} ({error}). Choose another {flags}."
            ) from None
        yield sock
    if uds:
        _remove_if_stale(Path(uds))


def url(sock: socket.socket, is_secure: bool) -> str:
    if sock.family == socket.AF_UNIX:
        return f"unix:{sock.getsockname()}"
    host, port = sock.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    return f"{'https' if is_secure else 'http'}://{address}:{port}"


def _remove_if_stale(path: Path) -> None:
    """A socket's file outlives a server that was killed. Any other file is left alone."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink(missing_ok=True)
