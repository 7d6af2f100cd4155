"""From a converted checkpoint to one in int4."""

from pathlib import Path

from jaxinfer_convert import store
from jaxinfer_convert.convert import write_checkpoint
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.verified import verified_reader


def requantize(wide: store.Checkpoint, out: Path) -> ModelSpec:
    """The caller holds the lock of `out`. Damage is found here, or it would get a new digest."""
    read = verified_reader(wide)
    files = (file for file in wide.assets.rglob("*") if file.is_file())
    assets = {file.relative_to(wide.assets): file for file in files}
    return write_checkpoint(store.Checkpoint(out, wide.manifest), read, assets, as_int4=True)
