"""`jaxinfer serve FOLDER`, with random weights that are made on the device and never stored."""

import json
import sys
import zlib
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxinfer import startup
from jaxinfer.cli import main
from jaxinfer_convert.locate import read_architecture
from jaxinfer_convert.store import Checkpoint, Manifest


class RandomCheckpoint(Checkpoint):
    def restore(self, shardings):
        stored = self.spec.parameters()
        return {
            path: jax.device_put(
                random_like(stored[path], zlib.crc32(path.encode()) >> 1), sharding
            )
            for path, sharding in shardings.items()
        }


@partial(jax.jit, static_argnums=0)
def random_like(parameter, seed):
    """Matrices keep their inputs' magnitude, and every scale is 1."""
    if parameter.input_axis is None:
        return jnp.ones(parameter.shape, parameter.dtype)
    values = jax.random.normal(jax.random.key(seed), parameter.shape)
    return (values / parameter.shape[parameter.input_axis] ** 0.5).astype(parameter.dtype)


def write_folder(folder, config):
    from tokenizers import Tokenizer, decoders, models

    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config["vocab_size"])}, "w0"))
    tokenizer.decoder = decoders.ByteLevel()
    (folder / "assets").mkdir()
    tokenizer.save(str(folder / "assets/tokenizer.json"))


def open_random(folder, *_):
    spec = read_architecture(folder, None, None)
    return RandomCheckpoint(
        Path(folder), Manifest(source="random", eos_token_ids=(), generation={}, spec=spec)
    )


if __name__ == "__main__":
    startup.open_model = open_random
    sys.exit(main())
