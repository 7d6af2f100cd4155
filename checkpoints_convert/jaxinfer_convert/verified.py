"""Reading a whole checkpoint on the host, with its digest checked."""

import zlib
from collections.abc import Callable

import numpy as np

from jaxinfer_convert import store
from jaxinfer_convert.digest import format_digest
from jaxinfer_convert.errors import DamagedCheckpoint
from jaxinfer_convert.reader import Leaves
from jaxinfer_convert.spec import leaves_of


def verified_reader(checkpoint: store.Checkpoint) -> Callable[[str], Leaves]:
    """Ask it for every parameter, in the spec's order. It raises at the last, if any is damaged."""
    stored, paths = checkpoint.spec.parameters(), list(checkpoint.spec.declared_parameters())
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
            batch.update(checkpoint.read(wanted))
        leaves = {leaf: batch.pop(leaf) for leaf in leaves_of(path, stored)}
        for array in leaves.values():
            checksum = zlib.crc32(array.view(np.uint8).data, checksum)
        if path == paths[-1] and format_digest(checksum) != checkpoint.manifest.digest:
            raise DamagedCheckpoint(checkpoint.path, "its weights do not match its digest")
        return dict(reversed(leaves.items()))

    return read
