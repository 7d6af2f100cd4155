"""From the name that a user gives to a checkpoint on disk."""

import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from etils import epath
from msgspec.structs import replace

from jaxinfer_convert import cache, finding, generation, int4, source, store
from jaxinfer_convert.config import Config
from jaxinfer_convert.convert import convert_folder
from jaxinfer_convert.errors import CheckpointError, DamagedCheckpoint, WriteError
from jaxinfer_convert.expected_quantization import with_expected_quantization
from jaxinfer_convert.families import find_family
from jaxinfer_convert.gguf.finding import find_gguf
from jaxinfer_convert.overrides import NO_OVERRIDES, Overrides, effects
from jaxinfer_convert.overrides.editing import edited
from jaxinfer_convert.overrides.variant import to_convert
from jaxinfer_convert.requantize import requantize
from jaxinfer_convert.spec import ModelSpec

logger = logging.getLogger(__name__)

BUCKETS = ("gs://", "s3://")
# In a cache entry whose weights failed to load. It says why.
_DAMAGE_NOTE = "damaged.txt"
_OUT_CURE = "Choose a place with room and write access."
_CACHE_CURE = (
    "Converted models go under JAXINFER_CACHE and downloads under HF_HOME, by default in ~/.cache. "
    "Set them, or --download-dir, to a folder with room and write access."
)


def open_model(
    model: str,
    revision: str | None = None,
    download_dir: Path | None = None,
    as_int4: bool = False,
    overrides: Overrides = NO_OVERRIDES,
) -> store.Checkpoint:
    """Open a checkpoint, or convert a Hugging Face or GGUF model into the cache first."""
    if is_converted(model):
        finding.refuse_revision(model, revision)
        path = epath.Path(model) if model.startswith(BUCKETS) else Path(model).expanduser()
        checkpoint = store.Checkpoint.open(path)
        if overrides.config:
            config = source.read_config(checkpoint.assets)
            effects.refuse_those_of_the_weights(model, config, overrides.config)
            effects.warn_of_idle(config, overrides.config)
        checkpoint = _in_int4(checkpoint, download_dir) if as_int4 else checkpoint
        return effects.applied(_with_current_defaults(checkpoint), overrides.config)
    with _with_cure(_CACHE_CURE):
        try:
            checkpoint = _open_cached(model, revision, download_dir, as_int4, overrides)
        except CheckpointError:
            # Reading a newer config, as `plan` does, moves the hub's cache to a commit whose
            # weights it lacks.
            if not (commit := finding.commit_for_offline_use(model, revision, download_dir)):
                raise
            logger.warning("The hub is out of reach, so %s is served at commit %s", model, commit)
            checkpoint = _open_cached(model, commit, download_dir, as_int4, overrides)
    return effects.applied(_with_current_defaults(checkpoint), overrides.config)


def discard(model: str, damage: DamagedCheckpoint) -> bool:
    """Have `open_model` convert it again. False for a checkpoint that the user named."""
    if not isinstance(damage.path, Path) or damage.path == Path(model).expanduser().resolve():
        return False
    with _with_cure(_CACHE_CURE), store.locked(damage.path):
        if damage.path.exists():
            (damage.path / _DAMAGE_NOTE).write_text(damage.cause)
    return True


def convert_model(
    model: str,
    out: Path,
    revision: str | None,
    download_dir: Path | None,
    dtype: str,
    quantization: str | None = None,
) -> None:
    if is_converted(model) and (quantization, dtype) != ("int4", "auto"):
        raise CheckpointError(
            f"{model} is already converted. Run `jaxinfer serve {model}`, "
            "or give just --quantization int4."
        )
    out = out.resolve()
    _refuse_overwrite(out)
    if is_converted(model):
        with _with_cure(_OUT_CURE), store.locked(out):
            _refuse_overwrite(out)
            requantize(open_model(model, revision), out)
        return
    with ExitStack() as stack:
        with _with_cure(_CACHE_CURE):
            found = finding.find_model(model, revision, download_dir)
            folders = stack.enter_context(found.fetched())
        with _with_cure(_OUT_CURE), store.locked(out):
            _refuse_overwrite(out)
            spec = convert_folder(folders, out, found.name, dtype, quantization)
    found.remember()
    generation.warn_of_unused(out / "assets", spec)


def read_architecture(
    model: str, revision: str | None, download_dir: Path | None, overrides: Overrides = NO_OVERRIDES
) -> ModelSpec:
    """The spec, from the config or the GGUF headers alone."""
    if is_converted(model):
        return open_model(model, revision, overrides=overrides).spec
    with _with_cure(_CACHE_CURE):
        if gguf := find_gguf(model, revision, download_dir, overrides.tokenizer):
            preview = gguf.preview()
            config = Config(preview.assets["config.json"], model)
            effects.refuse_those_of_the_weights(model, config, overrides.config)
            effects.warn_of_idle(config, overrides.config)
            return effects.with_overrides(preview.stored_spec(), config, overrides.config)
        config = source.read_config(finding.find_config(model, revision, download_dir, overrides))
    effects.warn_of_idle(config, overrides.config)
    config = edited(config, overrides.config)
    dtype = config.get("dtype", config.get("torch_dtype"))
    family = find_family(config)
    spec = family.read_spec(config)
    spec = with_expected_quantization(config, family, spec)
    return replace(spec, dtype=dtype if dtype in ("float32", "float16") else "bfloat16")


def _open_cached(
    model: str, revision: str | None, download_dir: Path | None, as_int4: bool, overrides: Overrides
) -> store.Checkpoint:
    own = finding.find_model(model, revision, download_dir, overrides)
    found = to_convert(own, overrides, cache.root_for(download_dir))
    out = _entry_path(download_dir, found.name, found.key(), as_int4)

    def write() -> None:
        with found.fetched() as folders:
            shutil.rmtree(out, ignore_errors=True)
            logger.info("Converting %s into %s", model, out)
            convert_folder(folders, out, found.name, "auto", "int4" if as_int4 else None)

    entry = _open_or_write(out, found.assets(), write)
    found.remember()
    return entry


def _in_int4(wide: store.Checkpoint, download_dir: Path | None) -> store.Checkpoint:
    """A copy in the cache, unless it is in int4 itself."""
    if int4.is_int4(wide.spec):
        return wide
    key = (wide.path / store.MANIFEST).read_text()  # which has the checksums of all its files
    out = _entry_path(download_dir, wide.manifest.source, key, as_int4=True)

    def write() -> None:
        shutil.rmtree(out, ignore_errors=True)
        logger.info("Quantizing %s into %s", wide.path, out)
        requantize(wide, out)

    with _with_cure(_CACHE_CURE):
        return _open_or_write(out, {}, write)


def _entry_path(download_dir: Path | None, name: str, key: str, as_int4: bool) -> Path:
    if as_int4:
        name, key = f"{name}-int4", hashlib.sha256(f"{key} {int4.VERSION}".encode()).hexdigest()
    return cache.cached_path(cache.root_for(download_dir), name, key)


def _open_or_write(
    out: Path, assets: dict[Path, Path], write: Callable[[], None]
) -> store.Checkpoint:
    entry = _open_entry(out, assets)
    if isinstance(entry, str):
        with store.locked(out):
            entry = _open_entry(out, assets)  # another process may have converted it
            if isinstance(entry, str):
                if out.exists():
                    logger.warning("%s is converted again: %s", out, entry)
                write()
                entry = store.Checkpoint.open(out)
    return entry


def _open_entry(path: Path, assets: dict[Path, Path]) -> store.Checkpoint | str:
    """The checkpoint, or why it cannot be used."""
    if (path / _DAMAGE_NOTE).exists():
        return (path / _DAMAGE_NOTE).read_text(errors="replace")
    try:
        entry = store.Checkpoint.open(path)
    except CheckpointError as error:
        return error.cause if isinstance(error, DamagedCheckpoint) else str(error)
    for name, file in assets.items():
        if not (entry.assets / name).exists():
            return f"it lacks the model's {name}"
        # An early entry has no checksums, but its source is at hand. The spec replaces the config.
        is_unchecked = not entry.has_checksums and name != Path("config.json")
        if is_unchecked and (entry.assets / name).read_bytes() != file.read_bytes():
            return f"its {name} differs from the model's"
    return entry


def _with_current_defaults(checkpoint: store.Checkpoint) -> store.Checkpoint:
    """From the assets, because the release that converted them may have read fewer fields."""
    assets, manifest = checkpoint.assets, checkpoint.manifest
    eos_ids = *manifest.eos_token_ids, *generation.read_eos_ids(assets, manifest.spec.vocab_size)
    manifest = replace(
        manifest,
        eos_token_ids=tuple(dict.fromkeys(eos_ids)),
        generation=manifest.generation | generation.read_defaults(assets),
    )
    generation.warn_of_unused(assets, manifest.spec)
    return dataclasses.replace(checkpoint, manifest=manifest)


def is_converted(model: str) -> bool:
    """Only a checkpoint can be read from a bucket."""
    return model.startswith(BUCKETS) or store.is_checkpoint(Path(model).expanduser())


@contextmanager
def _with_cure(cure: str) -> Iterator[None]:
    """For a folder that cannot be written, or even be searched."""
    try:
        yield
    except WriteError as error:
        raise CheckpointError(f"{error} {cure}") from None
    except PermissionError as error:
        raise CheckpointError(f"{error}. {cure}") from None


def _refuse_overwrite(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists. Delete it, or choose another place.")
