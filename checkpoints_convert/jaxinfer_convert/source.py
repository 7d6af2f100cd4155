"""A Hugging Face folder: its checked, lazily read safetensors and the files around them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json, read_optional_json, read_text, refuse_placeholder
from jaxinfer_convert.packed.settings import Packing
from jaxinfer_convert.spec import Shape

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
GGUF_INDEX = "jaxinfer-gguf.json"  # in the folder that stands for a GGUF model
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"
AWQ_CONFIG = "quant_config.json"
MODULES = "modules.json"  # of sentence-transformers
BPE_FILES = "vocab.json", "merges.txt"  # assets only where there is no tokenizer.json
TOKENIZERS = ("tokenizer.json",), ("tokenizer.model",), BPE_FILES
# Copied as they are into a checkpoint, so that a later release can read more from them.
ASSETS = (
    ADAPTER_CONFIG,
    MODELOPT_CONFIG,
    GPTQ_CONFIG,
    AWQ_CONFIG,
    MODULES,
    "*_Pooling/config.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)
FP8 = "F8_E4M3"
MXFP4 = "MXFP4"  # our name for bytes that each hold two values of 4 bits
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    FP8: ml_dtypes.float8_e4m3fn,
}
# Scales that are powers of two may be stored as just their exponents.
EXPONENTS = "F8_E8M0", "U8"


def unchanged(tensor: np.ndarray) -> np.ndarray:
    """Like every cut and transform, it takes JAX's arrays too."""
    return tensor


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: Shape
    stored_dtype: str
    offset: int  # in the file
    # For a part of a tensor: the shape of the whole, and how the part is cut from it.
    whole: Shape | None = field(default=None, kw_only=True)
    cut: Callable[[np.ndarray], np.ndarray] = field(default=unchanged, kw_only=True)

    @property
    def dtype(self) -> np.dtype:
        if self.stored_dtype == MXFP4:
            return np.dtype(np.uint8)
        if self.stored_dtype not in DTYPES:
            raise CheckpointError(
                f"{self.file}: {self.name} is {self.stored_dtype}. "
                f"Use weights in {', '.join(DTYPES)}."
            )
        return np.dtype(DTYPES[self.stored_dtype])

    def part(self, shape: Shape, cut: Callable[[np.ndarray], np.ndarray]) -> "StoredTensor":
        return replace(self, shape=shape, whole=self.shape, cut=cut)

    def read(self) -> np.ndarray:
        return self._mapped(self.dtype)

    def read_scales(self) -> np.ndarray:
        is_exponents = self.stored_dtype in EXPONENTS
        return self._mapped(ml_dtypes.float8_e8m0fnu) if is_exponents else self.read()

    def _mapped(self, dtype: Any) -> np.ndarray:
        """Memory-mapped, so that the OS can drop its pages and conversion stays small."""
        mapped = np.memmap(self.file, dtype, "r", self.offset, self.whole or self.shape)
        return self.cut(np.asarray(mapped))


Tensors = dict[str, StoredTensor]  # by name


@dataclass(frozen=True)
class Folders:
    """What one conversion reads. An adapter may be in the folder of the weights."""

    weights: Path
    adapter: Path | None = None

    def has_tokenizer(self) -> bool:
        return any(map(has_tokenizer, filter(None, (self.weights, self.adapter))))

    def assets(self) -> dict[Path, Path]:
        """By their names in a checkpoint. An adapter's files replace those of its base."""
        assets = {file.relative_to(self.weights): file for file in asset_files(self.weights)}
        if not self.adapter:
            return assets
        own = {file.relative_to(self.adapter): file for file in asset_files(self.adapter)}
        own.pop(Path("config.json"), None)
        if has_tokenizer(self.adapter):  # parts of two tokenizers would not agree
            assets = {name: file for name, file in assets.items() if not _is_of_tokenizer(name)}
        return assets | own


def tokenizer_files(folder: Path) -> list[Path]:
    return [file for file in asset_files(folder) if _is_of_tokenizer(file)]


def _is_of_tokenizer(asset: Path) -> bool:
    return "token" in asset.name or asset.name in BPE_FILES


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.exists():
        raise CheckpointError(
            f"{folder} has no config.json. Give a hub id, a Hugging Face model's folder, "
            "a GGUF file or a converted checkpoint."
        )
    config = Config(read_json(path), path)
    if config.section("quantization_config").get("quant_method") == "gptq":
        # transformers leaves out some settings that the quantizer's own file has.
        stated = read_optional_json(folder / GPTQ_CONFIG) | config.get("quantization_config")
        return config.with_values(quantization_config=stated)
    if config.get("quantization_config"):
        return config
    return config.with_values(quantization_config=_quantization_elsewhere(folder, config))


def _quantization_elsewhere(folder: Path, config: Config) -> dict[str, Any] | None:
    """Where quantizers used to write it, or under a text model."""
    compression = config.section("compression_config")
    if compression.get("config_groups") and compression.get("format") not in ("dense", "fakequant"):
        return config.get("compression_config")
    path = folder / MODELOPT_CONFIG
    modelopt = Config(read_optional_json(path), path)
    if modelopt.section("quantization").get("quant_algo"):
        return _checked(modelopt.get("quantization"), path)
    if gptq := read_optional_json(folder / GPTQ_CONFIG):
        return _checked({"quant_method": "gptq"} | gptq, folder / GPTQ_CONFIG)
    if "w_bit" in (awq := read_optional_json(folder / AWQ_CONFIG)):
        sizes = {"bits": awq["w_bit"], "group_size": awq.get("q_group_size")}
        return _checked({"quant_method": "awq"} | sizes | awq, folder / AWQ_CONFIG)
    return config.section("text_config").get("quantization_config")


def _checked(stated: dict[str, Any], path: Path) -> dict[str, Any]:
    """Here, so that a refusal names the file that has the setting."""
    Packing.of(Config({"quantization_config": stated}, path))
    return stated


def has_adapter(folder: Path) -> bool:
    return _is_listed(folder / ADAPTER_CONFIG)


def has_tokenizer(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in files) for files in TOKENIZERS)


def _is_listed(path: Path) -> bool:
    """A dangling link is a broken download, not an absent file."""
    return path.exists() or path.is_symlink()


def input_files(folder: Path) -> list[Path]:
    """Every file of the folder that a conversion reads."""
    if not has_adapter(folder):
        return asset_files(folder) + weight_files(folder)
    weights = weight_files(folder) if find_weights(folder) else []
    return [*asset_files(folder), *weights, adapter_file(folder)]


def asset_files(folder: Path) -> list[Path]:
    names = ASSETS if (folder / "tokenizer.json").exists() else ASSETS + BPE_FILES
    # By name, because a glob would pass over a dangling link.
    listed = [
        *folder.iterdir(),
        *(path for name in ASSETS if "/" in name for path in folder.glob(name)),
    ]
    files = sorted(path for path in listed if path.name in names or path.parent != folder)
    for path in files:
        refuse_placeholder(path)
    return files


def require_tokenizer(folders: Folders) -> None:
    if not folders.has_tokenizer():
        choices = ", or ".join(" with ".join(files) for files in TOKENIZERS)
        raise CheckpointError(
            f"{folders.weights} has no {choices}. Copy the model's tokenizer into it, "
            "or serve it with --tokenizer."
        )


def check_asset(path: Path) -> None:
    """Find a cut-off file now, and not when the checkpoint is first served."""
    if path.suffix == ".json" and path.name != MODULES:  # which is a list
        read_json(path)
    elif path.suffix in (".jinja", ".txt", ".json"):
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


def weight_names(folder: Path) -> tuple[str, ...]:
    """What transformers looks for, in its order of preference."""
    path = folder / "config.json"
    config = Config(read_optional_json(path), path)
    if (name := config.get("transformers_weights")) is None:
        return WEIGHTS, WEIGHT_INDEX
    if not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(name)):
        config.refuse("transformers_weights", "it must name safetensors in the model's folder")
    return (name,)


def find_weights(folder: Path) -> Path | None:
    """A file of weights, or the index of several."""
    return next(filter(_is_listed, (folder / name for name in weight_names(folder))), None)


def weight_files(folder: Path) -> list[Path]:
    if not (found := find_weights(folder)):
        raise CheckpointError(
            f"{folder} has no {' or '.join(weight_names(folder))}. jaxinfer reads no pickles: "
            "load the model with transformers and call `save_pretrained`, which writes safetensors."
        )
    return [folder / name for name in shard_names(found)] if found.suffix == ".json" else [found]


def adapter_file(folder: Path) -> Path:
    if not _is_listed(folder / ADAPTER_WEIGHTS):
        raise CheckpointError(
            f"{folder} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}. Save the adapter as "
            f"safetensors, or remove {ADAPTER_CONFIG} if it is merged into the weights already."
        )
    return folder / ADAPTER_WEIGHTS


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise CheckpointError(
            f"{index}: `weight_map` must map tensors to files in its folder. Download it again."
        )
    return sorted(set(weight_map.values()))


def stored_tensors(folder: Path) -> Tensors:
    """Every tensor by name, from the file headers alone."""
    if (folder / GGUF_INDEX).exists():
        from jaxinfer_convert.gguf.model import indexed_tensors

        return indexed_tensors(folder / GGUF_INDEX)
    tensors: Tensors = {}
    for path in weight_files(folder):
        for tensor in read_header(path):
            if tensor.name in tensors:
                raise CheckpointError(
                    f"{tensor.name} is in both {tensors[tensor.name].file} and {path}. "
                    "Download the model again into an empty folder."
                )
            tensors[tensor.name] = tensor
    return tensors


def read_header(path: Path) -> list[StoredTensor]:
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
