"""Every use of another project's private API. Check these first when upgrading JAX or tokamax.

Imports are inside the functions, because most need packages that only one platform has.
"""

import json
import mmap
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

CUDA_PLUGIN = "jax_plugins.xla_cuda13"


def distributed_process_id() -> int:
    """The id given to `jax.distributed`. On a TPU slice, `jax.process_index` can differ."""
    from jax._src import distributed

    return distributed.global_state.process_id


def coordinator_address() -> str:
    from jax._src import distributed

    return str(distributed.global_state.coordinator_address)


def tpu_attention_blocks(**sizes: int) -> Any:
    """Block sizes for tokamax's ragged paged attention, whose type it does not export."""
    from tokamax._src.ops.batched_rpa.api import BlockSizes

    return BlockSizes(**sizes)


def relabel_mosaic_registers(fragments: Any, layout: Any, shape: tuple[int, ...]) -> Any:
    """The same registers of a Mosaic GPU array, read under another layout."""
    registers = fragments.registers.reshape(layout.registers_shape(shape))
    return type(fragments)(_registers=registers, _layout=layout, _is_signed=None)


def mosaic_architecture(version: tuple[int, ...]) -> AbstractContextManager[Any]:
    """Make Mosaic GPU compile for a compute capability. Without a GPU it assumes Hopper."""
    from unittest import mock

    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: version)


def gpu_description(name: str) -> str | None:
    """XLA's target config for a GPU. No call returns it, but the CUDA plugin holds its text."""
    plugin = find_spec(CUDA_PLUGIN)
    for library in Path(str(plugin and plugin.origin)).parent.glob("*.so"):
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if (inside := data.find(f'device_description_str: "{name}"'.encode())) >= 0:
                return data[data.rfind(b"\0", 0, inside) + 1 : data.find(b"\0", inside)].decode()
    return None


def tokenizer_decoder_config(decoder: Any) -> dict[str, Any]:
    """The JSON of a `tokenizers` decoder. The public way serializes the whole vocabulary too."""
    return json.loads(decoder.__getstate__())
