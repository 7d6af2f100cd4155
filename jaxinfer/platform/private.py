"""Every use of another project's private API. Check these first when upgrading JAX or tokamax.

Imports are inside the functions, because most need packages that only one platform has.
"""

import json
import mmap
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

CUDA_PLUGINS = "jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12"
TPU_TILE_BYTES = 24 << 20  # of a grouped matmul's buffers: a few megabytes in each fetch


def backends_are_initialized() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def distributed_process_id() -> int:
    """The id given to `jax.distributed`. On a TPU slice, `jax.process_index` can differ."""
    from jax._src import distributed

    return distributed.global_state.process_id


def coordinator_address() -> str:
    from jax._src import distributed

    return str(distributed.global_state.coordinator_address)


@contextmanager
def thread_settings(settings: dict[str, Any]) -> Iterator[None]:
    """JAX's settings, for this thread and block. Only a few have a public context manager."""
    from jax._src import config

    with ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(config, name.removeprefix("jax_"))(value))
        yield


def tpu_attention_blocks(**sizes: int) -> Any:
    """Block sizes for tokamax's ragged paged attention, whose type it does not export."""
    from tokamax._src.ops.batched_rpa.api import BlockSizes

    return BlockSizes(**sizes)


def tpu_attention_cache_shape(*layout: Any) -> tuple[int, ...]:
    """From the pages, their tokens, the KV heads, their size and their type."""
    from tokamax._src.ops.batched_rpa.kernel.wrapper import get_kv_cache_shape

    return get_kv_cache_shape(*layout)


def fit_tpu_attention_schedules() -> None:
    """Make tokamax's attention size its schedule for the worst step that its shapes allow.

    It has a fixed size, which no argument reaches, and long contexts would write past its end.
    """
    from tokamax._src.ops.batched_rpa.kernel import configs, schedule

    def chunks(config: Any) -> int:
        serve = config.serve
        query_tiles = serve.num_seqs
        if config.mode != configs.RpaCase.DECODE:
            query_tiles += serve.total_q_tokens // config.bq_sz
        key_tiles = -(-serve.pages_per_seq * serve.page_size // config.bkv_sz)
        in_a_chunk = schedule.RpaSchedule.max_steps_ub(config) * config.batch_size
        return query_tiles * key_tiles // in_a_chunk + 1  # the last is written even if empty

    configs.RpaConfigs.max_schedule_size_multiplier = property(chunks)


def tpu_grouped_matmul(*arguments: Any, **options: Any) -> Any:
    """The kernel behind `tokamax.ragged_dot`, which takes scales only inside qwix's arrays."""
    from tokamax._src.ops.gmm_v2.gmm_v2 import gmm_v2

    return gmm_v2(*arguments, tile_info=_modest_tiles, **options)


def _modest_tiles(request: Any) -> Any:
    """By default, tiles fill the chip's memory and come in four heights. That takes minutes to
    compile, and can overflow with float32 results."""
    from tokamax._src.ops.gmm_v2.gmm_v2 import calculate_tiling_from_request

    tiles = calculate_tiling_from_request(replace(request, vmem_limit_bytes=TPU_TILE_BYTES))
    rows_per_expert = request.dims.size_m // request.dims.size_group
    height = min(tiles.tile_m, tiles.bucket_base * (1 if rows_per_expert < 256 else 2))
    return replace(tiles, tile_m=height, bucket_base=height)


def tpu_causal_convolution(*arguments: Any, **options: Any) -> Any:
    """tokamax's ragged convolution, which it does not export."""
    from tokamax._src.ops.experimental.ragged_causal_conv1d import causal_conv1d

    return causal_conv1d.ragged_causal_conv1d(*arguments, **options)


def relabel_mosaic_registers(fragments: Any, layout: Any, shape: tuple[int, ...]) -> Any:
    """The same registers of a Mosaic GPU array, read under another layout."""
    registers = fragments.registers.reshape(layout.registers_shape(shape))
    return type(fragments)(_registers=registers, _layout=layout, _is_signed=None)


def mosaic_architecture(version: tuple[int, ...]) -> AbstractContextManager[Any]:
    """Make Mosaic GPU compile for a compute capability. Without a GPU it assumes Hopper."""
    from unittest import mock

    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: version)


def gpu_description(name: str, compute_capability: tuple[int, int]) -> str | None:
    """XLA's target config for a GPU, changed to that capability. No call returns it, but the CUDA
    plugin holds its text."""
    major, minor = compute_capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # as real cards report
    field = (
        f"cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}"
    )
    plugins = filter(None, map(find_spec, CUDA_PLUGINS if find_spec("jax_plugins") else ()))
    for library in (
        so for plugin in plugins for so in Path(str(plugin.origin)).parent.glob("*.so")
    ):
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if (inside := data.find(f'device_description_str: "{name}"'.encode())) >= 0:
                text = data[data.rfind(b"\0", 0, inside) + 1 : data.find(b"\0", inside)].decode()
                return re.sub(r"cuda_compute_capability \{[^}]*\}", field, text)
    return None


def tokenizer_decoder_config(decoder: Any) -> dict[str, Any]:
    """The JSON of a `tokenizers` decoder. The public way serializes the whole vocabulary too."""
    return json.loads(decoder.__getstate__())
