"""A Hugging Face folder: its checked, lazily read safetensors and the files around them."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json, read_text, refuse_placeholder
from jaxinfer_convert.spec import Shape

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
# Copied as they are into a checkpoint, so that a later release can read more from them.
ASSETS = (
    *(name for files in TOKENIZERS for name in files),
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
FP8 = "F8_E4M3"
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    FP8: ml_dtypes.float8_e4m3fn,
}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: Shape
    stored_dtype: str
    offset: int  # in the file

    @property
    def dtype(self) -> np.dtype:
        if self.stored_dtype not in DTYPES:
            raise CheckpointError(
                f"{self.file}: {self.name} is {self.stored_dtype}. "
                f"Use weights in {', '.join(DTYPES)}."
            )
        return np.dtype(DTYPES[self.stored_dtype])

    def read(self) -> np.ndarray:
        """Memory-mapped, so that the OS can drop its pages and conversion stays small."""
        return np.memmap(self.file, self.dtype, "r", self.offset, self.shape)


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.exists():
        raise CheckpointError(
            f"{folder} has no config.json. Give a hub id, a Hugging Face model's folder "
            "or a converted checkpoint."
        )
    return Config(read_json(path), path)


def asset_files(folder: Path) -> list[Path]:
    if not any(all((folder / name).exists() for name in files) for files in TOKENIZERS):
        choices = ", or ".join(" with ".join(files) for files in TOKENIZERS)
        raise CheckpointError(f"{folder} has no {choices}. Copy the model's tokenizer into it.")
    # By name, because a glob would pass over a dangling link.
    listed = [*folder.iterdir(), *folder.glob("additional_chat_templates/*.jinja")]
    files = sorted(path for path in listed if path.name in ASSETS or path.parent != folder)
    for path in files:
        refuse_placeholder(path)
    return files


def check_asset(path: Path) -> None:
    """Find a cut-off file now, and not when the checkpoint is first served."""
    if path.suffix == ".json":
        read_json(path)
    elif path.suffix in (".jinja", ".txt"):
        read_text(path)
    elif not path.with_name("tokenizer.json").exists():  # which is read in its place
        import sentencepiece

        try:
            sentencepiece.SentencePieceProcessor(str(path))
        except (OSError, RuntimeError):
            raise CheckpointError(
                f"{path} is cut off or is no SentencePiece model. "
                "Download it again, or add tokenizer.json."
            ) from None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, in its order of preference."""
    if (folder / WEIGHTS).exists() or (folder / WEIGHTS).is_symlink():
        return [folder / WEIGHTS]
    if (folder / WEIGHT_INDEX).exists():
        return [folder / name for name in shard_names(folder / WEIGHT_INDEX)]
    raise CheckpointError(
        f"{folder} has no {WEIGHTS} or {WEIGHT_INDEX}. jaxinfer reads no pickles and no GGUF: "
        "load the model with transformers and call `save_pretrained`, which writes safetensors."
    )


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise CheckpointError(
            f"{index}: `weight_map` must map tensors to files in its folder. Download it again."
        )
    return sorted(set(weight_map.values()))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor by name, from the file headers alone."""
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for tensor in _read_header(path):
            if tensor.name in tensors:
                raise CheckpointError(
                    f"{tensor.name} is in both {tensors[tensor.name].file} and {path}. "
                    "Download the model again into an empty folder."
                )
            tensors[tensor.name] = tensor
    return tensors


def _read_header(path: Path) -> list[StoredTensor]:
    refuse_placeholder(path)
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # which checks the header
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path} is cut off or is not safetensors ({error}). Download it again."
        ) from None
    header.pop("__metadata__", None)
    return [
        StoredTensor(path, name, tuple(t["shape"]), t["dtype"], 8 + length + t["data_offsets"][0])
        for name, t in header.items()
    ]
