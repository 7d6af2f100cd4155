"""A PEFT adapter as low-rank factors, for serving beside its base model and other adapters."""

import re
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from jaxinfer_convert import source
from jaxinfer_convert.adapter import Adapter, Update
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.spec import LatentAttentionSpec, ModelSpec
from jaxinfer_convert.update import WeightNames

# Latent attention multiplies by these a head at a time, on the other side of its scores.
_ABSORBED = re.compile(r"layers/(\d+)/attention/(key|value)/kernel")


class Factors(NamedTuple):
    """An [in, out] kernel gains `down.T @ up`. PEFT's scale is in `up`."""

    down: np.ndarray  # [rank, in]
    up: np.ndarray  # [rank, out]


def adaptable_paths(spec: ModelSpec) -> set[str]:
    """The kernels that can differ from token to token in one batch."""

    def is_absorbed(path: str) -> bool:
        match = _ABSORBED.fullmatch(path)
        return bool(match and isinstance(spec.layers[int(match[1])].mixer, LatentAttentionSpec))

    return {
        path
        for path, parameter in spec.text_parameters().items()
        if path.startswith("layer") and parameter.input_axis == -2 and not parameter.num_experts
        if not is_absorbed(path)
    }


def read_factors(folder: Path, names: WeightNames, max_rank: int) -> dict[str, Factors]:
    """In float32, by the paths of the kernels that the adapter changes."""
    if not source.has_adapter(folder):
        raise CheckpointError(
            f"{folder} has no {source.ADAPTER_CONFIG}. Give the folder in which PEFT saved it."
        )
    adapter, adaptable = Adapter(folder, names.family.name_of), adaptable_paths(names.spec)
    _refuse_more_than_factors(adapter)
    factors, unused = {}, names.family.unused_tensors(names.spec)
    for module in adapter.modules:
        if re.fullmatch(unused, names.family.name_of(f"{module}.weight")):
            continue
        name = adapter.weight_name(module, names.origins)
        is_inputs_first = names.family.is_inputs_first(name)
        update = adapter.update(module, names.origins[name][0][2].shape, is_inputs_first)
        down, up = _matrices(update, adapter, module, max_rank)
        if not up.any():  # as in a vision tower, after training on text alone
            continue
        for path, _, origin in names.origins[name]:
            if path not in adaptable:
                _refuse(adapter, f"adapts {module}, which is no dense projection of a text layer")
            # The transform picks this kernel's outputs from those of a fused tensor.
            factors[path] = Factors(down, origin.transform(up.T if is_inputs_first else up))
    return factors


def _matrices(
    update: Update, adapter: Adapter, module: str, max_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """[rank, in] and [out, rank]."""
    if (rank := update.down.shape[0]) > max_rank:
        raise CheckpointError(
            f"{adapter.file} has the rank {rank} in {module}, and --max-lora-rank is {max_rank}. "
            "Start with a larger one."
        )
    down, up = (np.array(tensor.read(), np.float32) for tensor in (update.down, update.up))
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise CheckpointError(
            f"{adapter.file} has values that are not finite in {module}. Use an earlier checkpoint."
        )
    return down, up * np.float32(update.scale)


def _refuse_more_than_factors(adapter: Adapter) -> None:
    config = adapter.config
    for key in ("use_dora", "trainable_token_indices"):
        if config.get(key):
            _refuse(adapter, f"has `{key}`")
    if adapter.trained:
        key = "modules_to_save" if config.get("modules_to_save") else "bias"
        _refuse(adapter, f"replaces {min(adapter.trained)} (`{key}`)")
    if adapter.base_weights:
        cause = "`bias`" if min(adapter.base_weights).endswith("bias") else "saved embeddings"
        _refuse(adapter, f"replaces {min(adapter.base_weights)} ({cause})")


def _refuse(adapter: Adapter, what: str) -> NoReturn:
    raise CheckpointError(
        f"{adapter.file.parent} {what}, so it cannot share a batch with other adapters. "
        "Serve its folder as the model, which merges it."
    )
