"""`jaxinfer serve FOLDER`, with random weights that are never stored."""

import json
import sys
import zlib
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp

from block_models import in_blocks
from jaxinfer import startup
from jaxinfer.cli import main
from jaxinfer.kernels.blocks_check import blocks_to_check
from jaxinfer_convert.locate import read_architecture
from jaxinfer_convert.store import Checkpoint, Manifest

IN_BLOCKS = "in-blocks"  # a file that asks for the matrices in Q4_K and Q6_K


class RandomCheckpoint(Checkpoint):
    def restore(self, shardings):
        stored = self.spec.parameters()
        quantized = {
            path + end: leaf
            for path, fmt in self.spec.blocks.items()
            for end, leaf in random_leaves(fmt, *(axis.size for axis in stored[path].axes)).items()
        }
        return {
            path: jax.device_put(
                quantized[path]
                if path in quantized
                else random_like(stored[path], zlib.crc32(path.encode()) >> 1),
                sharding,
            )
            for path, sharding in shardings.items()
        }


@cache
def random_leaves(fmt, *shape):
    """They are made on the host, so like matrices get the same values."""
    return blocks_to_check(fmt, *shape).leaves(fmt)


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
    if (Path(folder) / IN_BLOCKS).exists():
        spec = in_blocks(spec)
    return RandomCheckpoint(
        Path(folder), Manifest(source="random", eos_token_ids=(), generation={}, spec=spec)
    )


if __name__ == "__main__":
    startup.open_model = open_random
    sys.exit(main())
