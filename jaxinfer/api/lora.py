"""Choosing a LoRA adapter in Python, as in vLLM."""

import os
from dataclasses import dataclass
from numbers import Integral

from jaxinfer.errors import RequestError
from jaxinfer.frontend.adapters import AdapterRegistry
from jaxinfer.scheduling.sequence import Adapter


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is read when its number is first used, or in each call with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""  # a folder or a hub id
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.lora_int_id, Integral) and self.lora_int_id > 0):
            raise RequestError("lora_int_id must be a whole number above 0.", "lora_int_id")


def adapter_for(request: LoRARequest | None, registry: AdapterRegistry) -> Adapter | None:
    if request is None:
        return None
    if not isinstance(request, LoRARequest):
        raise RequestError("lora_request must be a LoRARequest.", "lora_request")
    name, path = str(request.lora_name), os.fspath(request.lora_path)
    # Without a path, it may name one of `lora_modules`.
    found = registry.find(request.lora_int_id) or (None if path else registry.find(name))
    if not (found or path):
        raise RequestError(f"The adapter {name!r:.200} needs a lora_path.", "lora_path")
    if found and not request.load_inplace:
        if found.adapter.name != name or path not in ("", found.path):
            raise RequestError(
                f"lora_int_id {request.lora_int_id} is {found.adapter.name}, from {found.path}. "
                "Use another number, or load_inplace=True.",
                "lora_int_id",
            )
        return found.adapter
    if found:
        return registry.load(request.lora_int_id, name, path or found.path, found.is_pinned)
    return registry.load(request.lora_int_id, name, path, is_pinned=False)


def add(request: LoRARequest, registry: AdapterRegistry) -> bool:
    """Returns whether it was read now."""
    is_new = request.load_inplace or not registry.find(request.lora_int_id)
    adapter_for(request, registry)
    return is_new


def pin(lora_id: int, registry: AdapterRegistry) -> bool:
    if not (found := registry.find(lora_id)):
        raise RequestError(f"No adapter has the number {lora_id!r:.40}. Call add_lora first.")
    found.is_pinned = True
    return True


def numbers(registry: AdapterRegistry) -> set[int]:
    return {key for key in registry.all() if not isinstance(key, str)}
