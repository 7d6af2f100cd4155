"""The device on which a conversion works."""

from typing import Any

import jax


def host_device() -> Any:
    """The CPU, unless the process has left it out of JAX_PLATFORMS."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu" if "cpu" in platforms.split(",") else None)[0]
