"""The vision tower's programs, which fill pages of the image cache. Every device runs all of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.executor.interface import RowResult
from jaxinfer.executor.program import Compiler, Program, State, replicated
from jaxinfer.kernels.xla.common import storage_dtype
from jaxinfer.model.sharded import Arrays, ShardedModel
from jaxinfer.scheduling.image_cache import ImageLayout, TowerWork
from jaxinfer.scheduling.sequence import Tile

KEPT_TILES = 8  # of a tower with square tiles
FLOAT = 4


class TowerResults(NamedTuple):
    """Of a step that samples nothing. Waiting for it keeps the host from queueing a whole image."""

    last: Any  # the result of its last program

    def done(self) -> bool:
        return self.last.is_ready()

    def result(self) -> list[RowResult]:
        self.last.block_until_ready()
        return []


class TowerPrograms(ABC):
    def __init__(self, model: ShardedModel, layout: ImageLayout) -> None:
        assert model.spec.vision is not None
        self.model, self.spec, self.layout = model, model.spec.vision, layout
        on_cpu = model.mesh.devices.flat[0].platform == "cpu"
        pages = (1 + len(self.spec.deepstack)) * layout.num_pages
        shape = pages, layout.page_size, model.spec.hidden_size
        self.buffers: State = {"images": self._array(shape, storage_dtype(model.dtype, on_cpu))}

    @abstractmethod
    def programs(self, compiler: Compiler) -> list[Program]: ...

    @abstractmethod
    def launcher(self, compiler: Compiler, state: State) -> Callable[[TowerWork], Any]:
        """A launch returns the result of its last program, if it ran any."""

    @property
    @abstractmethod
    def scratch_estimate(self) -> int:
        """A bound in bytes, for before the programs are compiled."""

    def blank_work(self) -> TowerWork:
        """It runs every program."""
        side = self.spec.token_size if self.spec.native else self.spec.tile_size
        pixels, normalization = np.zeros((side, side, 3), np.uint8), np.zeros((2, 3), np.float32)
        return TowerWork(Tile(0, 1, b"", pixels, normalization), np.zeros(1, np.int32), 0, 1)

    def _stored(self, embeddings: jax.Array) -> jax.Array:
        narrow = embeddings.astype(self.model.dtype)
        return jax.lax.bitcast_convert_type(narrow, self.buffers["images"].dtype)

    def _array(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return replicated(self.model.mesh, shape, dtype)


class SquareTowerPrograms(TowerPrograms):
    """A tile has one page, and is one launch."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model, ImageLayout(model.image_tokens, KEPT_TILES, tile_pages=1))

    def programs(self, compiler: Compiler) -> list[Program]:
        model, size = self.model, self.spec.tile_size
        tower: Any = model.modules.vision

        def embed_tile(images: jax.Array, vision: Arrays, page: jax.Array, **tile: Any) -> Any:
            embeddings = self._stored(model.bind(tower, vision)(**tile))
            return {"images": images.at[page].set(embeddings)}, page + 1

        inputs = {
            "page": self._array((), np.int32),
            "pixels": self._array((size, size, 3), np.uint8),
            "normalization": self._array((2, 3), np.float32),
        }
        return [
            compiler.compile(
                embed_tile,
                updates=("images",),
                reads=("vision",),
                inputs=inputs,
                identity=model.identity,
            )
        ]

    def launcher(self, compiler: Compiler, state: State) -> Callable[[TowerWork], Any]:
        (embed_tile,) = self.programs(compiler)

        def launch(work: TowerWork) -> Any:
            if work.start:
                return None
            tile, page = work.tile, work.pages[0]
            return embed_tile(
                state, page=page, pixels=tile.pixels, normalization=tile.normalization
            )

        return launch

    @property
    def scratch_estimate(self) -> int:
        patches = self.spec.side**2
        return 2 * FLOAT * patches * (self.spec.num_heads * patches + self.spec.intermediate_size)
