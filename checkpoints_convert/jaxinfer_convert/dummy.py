"""`--load-format dummy`: a model with random weights, from its config and its tokenizer alone."""

import atexit
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np

from jaxinfer_convert import finding, generation, int4, locate, source, store
from jaxinfer_convert.gguf.finding import find_gguf
from jaxinfer_convert.overrides import NO_OVERRIDES, Overrides
from jaxinfer_convert.overrides.editing import edited
from jaxinfer_convert.spec import Parameter

PERIOD = 65521  # of the values; a prime, so that no two rows are alike
SMALL_SCALE = 120  # in MXFP4: 2 ** -7


@dataclass(frozen=True)
class DummyCheckpoint(store.Checkpoint):
    """Its folder has only the assets."""

    def restore(self, shardings: dict[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
        stored = self.spec.parameters()
        return {
            path: jax.make_array_from_callback(
                stored[path].shape, sharding, partial(_random_shard, path, stored[path])
            )
            for path, sharding in shardings.items()
        }


def open_dummy(
    model: str,
    revision: str | None,
    download_dir: Path | None,
    as_int4: bool,
    overrides: Overrides = NO_OVERRIDES,
) -> DummyCheckpoint:
    spec = locate.read_architecture(model, revision, download_dir, overrides)
    folder = Path(tempfile.mkdtemp(prefix="jaxinfer-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    assets = folder / "assets"
    if locate.is_converted(model):
        shutil.copytree(locate.open_model(model).assets, assets)
    elif gguf := find_gguf(model, revision, download_dir, overrides.tokenizer):
        assets.mkdir()
        for name, values in gguf.preview().assets.items():
            (assets / name).write_text(json.dumps(values))
    else:
        found = finding.find_model(model, revision, download_dir, overrides)
        assert isinstance(found, finding.Model)
        if not overrides.tokenizer:
            source.require_tokenizer(found.folders)
        store.copy_assets(found.assets(), assets)
    if overrides.tokenizer and not source.has_tokenizer(assets):
        lent = source.tokenizer_files(overrides.tokenizer)
        store.copy_assets({Path(file.name): file for file in lent}, assets)
    if overrides.config:
        config = edited(source.read_config(assets), overrides.config)
        (assets / "config.json").write_text(json.dumps(config.values()))
    spec = int4.with_int4(spec) if as_int4 else spec
    manifest = store.Manifest(
        source=model,
        eos_token_ids=generation.read_eos_ids(assets, spec.vocab_size),
        generation=generation.read_defaults(assets),
        spec=spec,
    )
    return DummyCheckpoint(folder, manifest)


def _random_shard(path: str, leaf: Parameter, index: tuple[slice, ...] | None) -> np.ndarray:
    """Shards of one shape are equal, so every host makes the same replicas."""
    shape, dtype = np.broadcast_to(0, leaf.shape)[index or ()].shape, np.dtype(leaf.dtype)
    random = np.random.default_rng(list(path.encode()))
    if path.endswith("_order"):
        return np.broadcast_to(np.arange(leaf.shape[-1], dtype=dtype), shape)
    if dtype == np.uint8 and path.endswith("_scale"):
        return np.full(shape, SMALL_SCALE, dtype)
    if dtype.kind in "iu":
        values = random.integers(0, 256, PERIOD, np.uint8).view(dtype)
        return np.resize(values & 15 if path.endswith("_zero") else values, shape)
    size = 1e-4 if path.endswith(("_scale", "_min")) else 1 if dtype.itemsize == 1 else 0.02
    return np.resize(random.uniform(-size, size, PERIOD).astype(dtype), shape)
