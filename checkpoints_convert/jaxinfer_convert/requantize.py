"""From a converted checkpoint to one in int4."""

import zlib
from pathlib import Path

import numpy as np

from jaxinfer_convert import store
from jaxinfer_convert.convert import write_checkpoint
from jaxinfer_convert.digest import format_digest
from jaxinfer_convert.errors import DamagedCheckpoint
from jaxinfer_convert.reader import Leaves
from jaxinfer_convert.spec import ModelSpec, leaves_of


def requantize(wide: store.Checkpoint, out: Path) -> ModelSpec:
    """The caller holds the lock of `out`. Damage is found here, or it would get a new digest."""
    stored, paths = wide.spec.parameters(), list(wide.spec.declared_parameters())
    sizes = {path: leaf.size * np.dtype(leaf.dtype).itemsize for path, leaf in stored.items()}
    batch: dict[str, np.ndarray] = {}
    checksum = 0

    def read(path: str) -> Leaves:
        nonlocal checksum
        if path not in batch:  # each call of Orbax is slow, so the next ones are read too
            wanted: list[str] = []
            for later in paths[paths.index(path) :]:
                if wanted and sum(sizes[each] for each in (*wanted, later)) > store.BATCH_BYTES:
                    break
                wanted += leaves_of(later, stored)
            batch.update(wide.read(wanted))
        leaves = {leaf: batch.pop(leaf) for leaf in leaves_of(path, stored)}
        for array in leaves.values():
            checksum = zlib.crc32(array.view(np.uint8).data, checksum)
        if path == paths[-1] and format_digest(checksum) != wide.manifest.digest:
            raise DamagedCheckpoint(wide.path, "its weights do not match its digest")
        return dict(reversed(leaves.items()))

    files = (file for file in wide.assets.rglob("*") if file.is_file())
    assets = {file.relative_to(wide.assets): file for file in files}
    return write_checkpoint(store.Checkpoint(out, wide.manifest), read, assets, as_int4=True)
