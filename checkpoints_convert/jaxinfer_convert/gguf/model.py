"""A GGUF model, checked, with the files that a Hugging Face folder would have for it."""

import json
import math
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jaxinfer_convert import generation, source
from jaxinfer_convert.blocks import BlockTensor
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families import by_path, find_family
from jaxinfer_convert.files import read_json
from jaxinfer_convert.gguf.architectures import read_config
from jaxinfer_convert.gguf.decoder import Values
from jaxinfer_convert.gguf.header import Header, joined, read_header
from jaxinfer_convert.gguf.layout import text_tensors
from jaxinfer_convert.gguf.metadata import Metadata
from jaxinfer_convert.gguf.names import Files
from jaxinfer_convert.gguf.projector import Described, with_projector
from jaxinfer_convert.gguf.tokenizer import Vocabulary
from jaxinfer_convert.gguf.tower import vision_tensors
from jaxinfer_convert.spec import ModelSpec

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufModel:
    """It reads no weights. Making it and its `assets` refuses whatever cannot be served."""

    def __init__(
        self, shards: list[Header], projector: Header | None, tokenizer: Path | None = None
    ) -> None:
        """The folder of a `tokenizer` stands in for a vocabulary that cannot be read."""
        self._tokenizer = tokenizer
        self._header = header = joined(shards)
        architecture, config = read_config(header)
        self._vocabulary = Vocabulary(header, config["vocab_size"])
        own = Described(config, {})
        if projector:
            own = with_projector(config, header, projector, self._vocabulary)
        self._config, self._processor = own.config | {by_path.KEY: True}, own.processor
        self.left_out = own.left_out
        checked = Config(self._config, header.file)
        self._spec = find_family(checked).read_spec(checked)
        self.tensors = text_tensors(header, architecture, self._spec)
        if projector and self._spec.vision:
            self.tensors |= vision_tensors(projector, self._spec.vision, self._spec.hidden_size)

    @classmethod
    def read(cls, files: Files, tokenizer: Path | None = None) -> "GgufModel":
        shards = list(map(read_header, files.shards))
        projector = joined([read_header(files.projector)]) if files.projector else None
        return cls(shards, projector, tokenizer)

    @cached_property
    def assets(self) -> dict[str, Values]:
        """The samplers that we lack keep their own names, under which a start warns of them."""
        sampling, vocabulary = Metadata(self._header, "general.sampling."), self._vocabulary
        defaults = {_SAMPLING.get(key, key): sampling.get(key) for key in sampling.names()}
        tokens = {"eos_token_id": vocabulary.eos_ids(), "suppress_tokens": vocabulary.suppressed()}
        return {
            "config.json": self._config,
            **self._pipeline(),
            "tokenizer_config.json": vocabulary.config(),
            generation.FILE: defaults | tokens,
        } | ({"preprocessor_config.json": self._processor} if self._processor else {})

    def _pipeline(self) -> dict[str, Values]:
        try:
            return {"tokenizer.json": self._vocabulary.pipeline()}
        except CheckpointError as error:
            if not self._tokenizer:
                raise CheckpointError(f"{error} Or serve it with --tokenizer.") from None
        self._vocabulary.require_same(self._tokenizer)
        return {}

    def stored_spec(self) -> ModelSpec:
        """With the formats and the commonest dtype that a conversion gives it."""
        blocks, sizes, parameters = {}, Counter[Any](), self._spec.parameters()
        quantizable = set(self._spec.quantizable_paths())
        for path, parameter in parameters.items():
            tensor = self.tensors[by_path.source_names(path, parameter)[0]]
            if isinstance(tensor, BlockTensor) and path in quantizable:
                blocks[path] = tensor.format
            else:
                sizes[tensor.dtype.name] += math.prod(parameter.shape)
        return replace(self._spec, blocks=blocks, dtype=max(sizes, key=sizes.__getitem__))

    def write_folder(self, folder: Path, files: Files) -> None:
        """What `convert_folder` reads. An index of the files stands for the weights."""
        index = {"shards": files.shards, "projector": files.projector}
        for name, values in (self.assets | {source.GGUF_INDEX: index}).items():
            (folder / name).write_text(json.dumps(values, default=str))


def indexed_tensors(index: Path) -> source.Tensors:
    shards, projector = read_json(index).values()
    return GgufModel.read(Files(tuple(map(Path, shards)), projector and Path(projector))).tensors
