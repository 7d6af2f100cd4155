"""What `LLM` and `AsyncLLM` share: starting the engine, asking about it, and closing it."""

import gc
import os
import weakref
from dataclasses import fields, replace
from typing import Any, Self

import jax
import numpy as np

from jaxinfer.api.tokenizer import PublicTokenizer
from jaxinfer.config import vllm_options
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import StartupError
from jaxinfer.platform import host
from jaxinfer.startup import load_beside_caller


class BaseLLM:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        devices: Any = None,
        mesh: Any = None,
        **options: Any,
    ) -> None:
        own = {option.name for option in fields(EngineOptions)}
        if unknown := options.keys() - own - vllm_options.VLLM_ONLY.keys():
            names = ", ".join(sorted({*own, "devices", "mesh"}))
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)}. It has: {names}.")
        vllm_options.review(options)
        settings = EngineOptions(**{name: options[name] for name in own & options.keys()})
        chosen = _chosen_devices(devices, mesh)
        loaded = load_beside_caller(os.fspath(model), settings, chosen, self._may_span_hosts)
        self._processor, self._control = loaded.processor, loaded.control()
        # As in vLLM, max_new_tokens limits a server's clients, and is only a default here.
        self._processor.defaults = replace(self._processor.defaults, most_tokens=None)
        self._client = self._control.client
        weakref.finalize(self, self._client.close)  # its thread would keep the model in memory

    # Each host has an engine of its own, and they stay in step only if they get the same calls.
    _may_span_hosts = True

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the model's own generation config."""
        return SamplingParams(**self._processor.defaults.model)

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._processor)

    def close(self) -> None:
        """Stop the engine and free its memory. Calls that are still open raise an EngineError."""
        self._client.close()
        gc.collect()
        host.release_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _chosen_devices(devices: Any, mesh: Any) -> list[Any] | None:
    if devices is None and mesh is None:
        return None
    if devices is not None and mesh is not None:
        raise StartupError("devices and mesh say the same thing. Give only one.")
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise StartupError("mesh must be a jax.sharding.Mesh. Or give a list as devices.")
    chosen = list(np.ravel(devices if mesh is None else mesh.devices))
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise StartupError("The engine needs one or more of JAX's devices, as in jax.devices().")
    if len(set(chosen)) < len(chosen) or len({device.platform for device in chosen}) > 1:
        raise StartupError("The devices must all differ, and be of one platform.")
    if not set(chosen) & set(jax.local_devices(backend=chosen[0].platform)):
        raise StartupError(
            "None of the devices is on this host. Start the engine only where one is."
        )
    return chosen
