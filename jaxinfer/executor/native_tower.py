"""The programs of a tower that reads whole images. Each takes one block of patches.

They are the same few for every size of image and for every layer, whose weights are arguments.
Between them, an image's states, keys and values stay in its pages.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxinfer.executor.program import Compiler, Program, State
from jaxinfer.executor.tower import FLOAT, TowerPrograms
from jaxinfer.model.params import params
from jaxinfer.model.sharded import ShardedModel
from jaxinfer.model.vision.native import PAGE_TOKENS, Block, NativeTower
from jaxinfer.scheduling.cache_specs import blocks_for
from jaxinfer.scheduling.image_cache import ImageLayout, TowerWork

SPARE_SHARE = 8  # beside the largest image, there is room for others of an eighth its size
KERNEL_HEAD = 128  # accelerators pad a head to a multiple of this


class Place(NamedTuple):
    """Where a launch works. It is sent as one array, with the pages last."""

    first_page: Any  # of the block, among the image's
    rows: Any  # of tokens
    columns: Any
    level: Any  # of the embeddings that a merger writes
    pages: Any  # the image's, and then the spare ones


class Stage(NamedTuple):
    """A pass over all the blocks of an image."""

    program: Program
    weights: list[str]  # their names
    level: int = 0


class NativeTowerPrograms(TowerPrograms):
    def __init__(self, model: ShardedModel, max_step_tokens: int, max_model_len: int) -> None:
        tokens = min(model.image_tokens, max_model_len)
        tile_pages = blocks_for(tokens, PAGE_TOKENS)
        spare_pages = blocks_for(max(tokens // SPARE_SHARE, max_step_tokens), PAGE_TOKENS)
        super().__init__(model, ImageLayout(PAGE_TOKENS, tile_pages + spare_pages, tile_pages))
        assert isinstance(model.modules.vision, NativeTower)
        self._tower, self._page_patches = model.modules.vision, PAGE_TOKENS * self.spec.merge**2
        self._block_pages = blocks_for(max_step_tokens, self._page_patches)
        self._table_size = tile_pages + self._block_pages
        attention, pages = self._tower.attention, self.layout.num_pages
        self._kv_pages = self._page_patches // attention.backend.page_size  # in one of ours
        pool = attention.pool_shapes((pages + self._block_pages) * self._kv_pages)
        self.buffers |= {
            "patches": self._array((pages, self._page_patches, self.spec.hidden_size), np.float32),
            "patch_pool": [self._array(like.shape, like.dtype) for like in pool],
        }

    def programs(self, compiler: Compiler) -> list[Program]:
        return list({id(s.program): s.program for s in self._stages(compiler)}.values())

    @property
    def scratch_estimate(self) -> int:
        spec, patches = self.spec, self._block_pages * self._page_patches
        head = blocks_for(self._tower.attention.shape.head_dim, KERNEL_HEAD) * KERNEL_HEAD
        pixels = spec.parameters(1)["patches/project/kernel"].shape[0]
        widths = 8 * spec.num_heads * head + spec.intermediate_size + pixels
        return 2 * FLOAT * patches * (widths + self.model.spec.hidden_size)

    def launcher(self, compiler: Compiler, state: State) -> Callable[[TowerWork], Any]:
        stages = self._stages(compiler)
        size, block_tokens = self.spec.token_size, self._block_pages * PAGE_TOKENS
        spare = self.layout.num_pages + np.arange(self._table_size).clip(0, self._block_pages - 1)

        def launch(work: TowerWork) -> Any:
            tile, table = work.tile, np.concatenate([work.pages, spare])[: self._table_size]
            tokens, columns = tile.end - tile.start, tile.pixels.shape[1] // size
            blocks = blocks_for(tokens, block_tokens)

            def run(stage: int, block: int, **inputs: Any) -> Any:
                program, names, level = stages[stage]
                weights = [state["vision"][name] for name in names]
                scalars = block * self._block_pages, tokens // columns, columns, level
                place = np.concatenate([scalars, table], dtype=np.int32)
                return program(state, weights=weights, place=place, **inputs)

            result = None
            for block in range(0 if work.start else blocks):
                squares = tile.pixels.reshape(-1, size, columns, size, 3)
                own = np.arange(block * block_tokens, (block + 1) * block_tokens) % tokens
                pixels = squares[own // columns, :, own % columns]
                result = run(0, block, pixels=pixels, normalization=tile.normalization)
            total = (len(stages) - 1) * blocks
            for index in range(work.start * total // tile.cost, work.end * total // tile.cost):
                result = run(1 + index // blocks, index % blocks)
            return result

        return launch

    def _stages(self, compiler: Compiler) -> list[Stage]:
        tower, stage, size = self._tower, partial(self._stage, compiler), self.spec.token_size
        image = {
            "pixels": self._array((self._block_pages * PAGE_TOKENS, size, size, 3), np.uint8),
            "normalization": self._array((2, 3), np.float32),
        }
        merge = partial(stage, self._merge, updates=("images",), reads=("patches",))
        stages = [stage(self._embed, tower.patches, updates=("patches",), inputs=image)]
        for index, layer in enumerate(tower.layers):
            stages.append(stage(self._store, layer, updates=("patch_pool",), reads=("patches",)))
            stages.append(stage(self._encode, layer, updates=("patch_pool", "patches")))
            if index in self.spec.deepstack:
                rank = self.spec.deepstack.index(index)
                stages.append(merge(tower.deepstack[rank])._replace(level=1 + rank))
        return [*stages, merge(tower.merger)]

    def _stage(
        self,
        compiler: Compiler,
        body: Callable[..., State],
        module: nnx.Module,
        updates: tuple[str, ...],
        reads: tuple[str, ...] = (),
        inputs: State | None = None,
    ) -> Stage:
        model, sources = self.model, [param.source for param in params(module)]
        names, patches = [s.name for s in sources], self._block_pages * self._page_patches

        def program(weights: list[Any], place: jax.Array, **arrays: Any) -> Any:
            own = Place(place[0], place[1], place[2], place[3], place[4:])
            indices = own.first_page * self._page_patches + jnp.arange(patches)
            block = Block(indices, own.rows, own.columns, self.spec.merge)
            bound = model.bind(module, dict(zip(names, weights, strict=True)))
            return body(bound, block, own, **arrays), block.num_patches

        program.__name__ = f"tower{body.__name__}"
        shapes = {
            "weights": [model.store.shapes[name] for name in names],
            "place": self._array((4 + self._table_size,), np.int32),
        }
        compiled = compiler.compile(
            program,
            updates=updates,
            reads=reads,
            inputs=shapes | (inputs or {}),
            # Sources are equal for like layers. The last merger may have deepstack's shapes.
            version=(*sources, module is self._tower.merger),
            identity=(model.identity, self.layout, self._block_pages),
        )
        return Stage(compiled, names)

    def _embed(
        self,
        module: Any,
        block: Block,
        place: Place,
        patches: jax.Array,
        pixels: jax.Array,
        normalization: jax.Array,
    ) -> State:
        gain, bias = normalization
        return {"patches": _written(patches, self._own(place), module(pixels * gain + bias, block))}

    def _store(
        self, layer: Any, block: Block, place: Place, patches: jax.Array, patch_pool: list[Any]
    ) -> State:
        x = _read(patches, self._own(place))
        return {"patch_pool": layer.store(x, block, patch_pool, self._kv_table(place))}

    def _encode(
        self, layer: Any, block: Block, place: Place, patches: jax.Array, patch_pool: list[Any]
    ) -> State:
        own = self._own(place)
        x, patch_pool = layer(_read(patches, own), block, patch_pool, self._kv_table(place))
        return {"patch_pool": patch_pool, "patches": _written(patches, own, x)}

    def _merge(
        self, merger: Any, block: Block, place: Place, patches: jax.Array, images: jax.Array
    ) -> State:
        own, count = self._own(place), self.layout.num_pages
        pages = jnp.where(own < count, place.level * count + own, len(images))
        return {"images": _written(images, pages, self._stored(merger(_read(patches, own), block)))}

    def _own(self, place: Place) -> jax.Array:
        """The block's pages."""
        return jax.lax.dynamic_slice_in_dim(place.pages, place.first_page, self._block_pages)

    def _kv_table(self, place: Place) -> jax.Array:
        return (place.pages[:, None] * self._kv_pages + jnp.arange(self._kv_pages)).ravel()


def _read(pool: jax.Array, pages: jax.Array) -> jax.Array:
    return pool.at[pages].get(mode="clip").reshape(-1, pool.shape[-1])


def _written(pool: jax.Array, pages: jax.Array, rows: jax.Array) -> jax.Array:
    """Only keys and values have the spare pages, so the rows for those are dropped."""
    return pool.at[pages].set(rows.reshape(-1, *pool.shape[1:]), mode="drop")
