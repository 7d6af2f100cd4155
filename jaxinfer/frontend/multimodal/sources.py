"""The bytes behind an image's URL. No file of this machine is ever read."""

import asyncio
import base64
import functools
import threading
import urllib.parse
from collections.abc import Callable, Collection
from typing import Any

from jaxinfer.frontend import pacing

MAX_BYTES = 20 << 20
FETCH_SECONDS = 10  # for one image, with its redirects
MAX_REDIRECTS = 5
_TOO_LARGE = f"is over the limit of {MAX_BYTES >> 20} MiB. Send a smaller one"


class ImageError(Exception):
    """Its text completes the sentence "The image at ..."."""


def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    if url[:5].lower() == "data:":
        return _read_data_url(url)
    fetch = _fetch(url, allowed_hosts, pacing.memory_holder())
    return pacing.result_of(asyncio.run_coroutine_threadsafe(fetch, _fetch_loop()))


@functools.cache
def _fetch_loop() -> asyncio.AbstractEventLoop:
    """On a thread of its own, because the caller's may already run an event loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="image-fetch", daemon=True).start()
    return loop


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


async def _fetch(url: str, allowed_hosts: Collection[str], hold: Callable[[int], None]) -> bytes:
    import aiohttp

    async def check_host(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
        """Runs for each redirect too, on the very URL that the client connects to."""
        names = request.url.host, request.url.raw_host
        spellings = {*names, *(f"{name}:{request.url.port}" for name in names)}
        if spellings.isdisjoint(map(str.lower, allowed_hosts)):
            raise ImageError(
                f"is on {request.url.host:.200}, which --allowed-media-domains does not name. "
                "Send it as a data URL, or start the server with that flag"
            )
        return await send(request)

    if not url.lower().lstrip().startswith(("http://", "https://")):
        raise ImageError("is no data, http or https URL. Files are not read: send a data URL")
    session = aiohttp.ClientSession(
        headers={"User-Agent": "jaxinfer", "Accept": "image/*", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=FETCH_SECONDS),
        auto_decompress=False,
        middlewares=[check_host],
    )
    try:
        async with session, session.get(url, max_redirects=MAX_REDIRECTS + 1) as response:
            if response.status != 200:
                raise OSError(f"the host answered {response.status}")
            data = bytearray()
            async for chunk in response.content.iter_any():
                hold(len(chunk))
                data += chunk
                if max(len(data), response.content_length or 0) > MAX_BYTES:
                    raise ImageError(_TOO_LARGE)
            return bytes(data)
    except TimeoutError:
        problem = f"could not be fetched within {FETCH_SECONDS} s"
    except aiohttp.TooManyRedirects:
        problem = f"is behind more than {MAX_REDIRECTS} redirects"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        problem = f"could not be fetched ({error!s:.100})"
    raise ImageError(f"{problem}. Send it as a data URL")
