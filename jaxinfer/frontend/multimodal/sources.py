"""The bytes behind an image's URL. No file of this machine is ever read."""

import base64
import contextlib
import http.client
import socket
import threading
import time
import urllib.parse
from collections.abc import Collection

MAX_BYTES = 20 << 20
FETCH_SECONDS = 10  # for one image, with its redirects
MAX_REDIRECTS = 5
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_TOO_LARGE = f"is over the limit of {MAX_BYTES >> 20} MiB. Send a smaller one"


class ImageError(Exception):
    """Its text completes the sentence "The image at ..."."""


def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    if url[:5].lower() == "data:":
        return _read_data_url(url)
    deadline = time.monotonic() + FETCH_SECONDS
    for _ in range(MAX_REDIRECTS + 1):
        try:
            result = _get(url, allowed_hosts, deadline)
            if isinstance(result, bytes):
                return result
            url = urllib.parse.urljoin(url, result)
        except (OSError, ValueError, http.client.HTTPException) as error:
            is_late = time.monotonic() >= deadline
            reason = f"within {FETCH_SECONDS} s" if is_late else f"({error!s:.100})"
            raise ImageError(f"could not be fetched {reason}. Send it as a data URL") from None
    raise ImageError(f"is behind more than {MAX_REDIRECTS} redirects. Send it as a data URL")


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = urllib.parse.unquote_to_bytes(payload)
    if header.lower().endswith(";base64"):
        try:  # with line breaks, the URL-safe alphabet or no padding, as encoders write it
            data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n=")
            data = base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
        except ValueError:
            raise ImageError("is not valid base64. Encode it again") from None
    if len(data) > MAX_BYTES:
        raise ImageError(_TOO_LARGE)
    return data


def _get(url: str, allowed_hosts: Collection[str], deadline: float) -> bytes | str:
    """The body, or where it has moved. We connect to the very host that was checked."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in _CONNECTIONS or not parts.hostname:
        raise ImageError("is no data, http or https URL. Files are not read: send a data URL")
    if {parts.hostname, f"{parts.hostname}:{parts.port}"}.isdisjoint(map(str.lower, allowed_hosts)):
        raise ImageError(
            f"is on {parts.hostname:.200}, which --allowed-media-domains does not name. "
            "Send it as a data URL, or start the server with that flag"
        )
    kind = _CONNECTIONS[parts.scheme]
    seconds = max(deadline - time.monotonic(), 1e-3)
    connection = kind(parts.hostname, parts.port or kind.default_port, timeout=seconds)
    with contextlib.closing(connection):
        connection.connect()
        # A timeout holds for each read, so a host that drips bytes needs a limit on the whole.
        timer = threading.Timer(deadline - time.monotonic(), _cut, [connection.sock])
        timer.start()
        try:
            target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
            headers = {"User-Agent": "jaxinfer", "Accept": "image/*"}
            connection.request(
                "GET", urllib.parse.quote(target, "%/?=&:;+,@~!$'()*"), None, headers
            )
            response = connection.getresponse()
            if response.status // 100 == 3 and (moved := response.getheader("Location")):
                return moved
            if response.status != 200:
                raise OSError(f"the host answered {response.status}")
            if (response.length or 0) > MAX_BYTES or len(
                data := response.read(MAX_BYTES + 1)
            ) > MAX_BYTES:
                raise ImageError(_TOO_LARGE)
            if response.length or time.monotonic() >= deadline:
                raise OSError("the transfer was cut off")
            return data
        finally:
            timer.cancel()


def _cut(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
