"""GGUF files: those that llama.cpp's converter made (see record_gguf.py), and edits of them."""

import functools
import json
import math
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import drawing
import tiny

RECORDED = Path(__file__).parents[1] / "expected/gguf.tar.xz"
QUANTS = "Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"
# Where a block has float16 factors, in float16s.
_FACTORS = {"Q5_1": [0, 1], "Q4_K": [0, 1], "Q5_K": [0, 1], "Q6_K": [104]}


def write_source(folder, config, shapes):
    """The Hugging Face folder of a recording. Its rows are shifts of one, so they compress well."""

    def patterned(tensors):
        for name, shape in shapes.items():
            rows = np.arange(math.prod(shape[:-1]))[:, None] * 37 + zlib.crc32(name.encode())
            values = (rows + np.arange(shape[-1])) % 509 / 256 - 1
            tensors[name] = np.float32(values).reshape(shape)

    tiny.write_model(folder, patterned, dict.fromkeys(shapes, (1,)), **config)
    kind = config["model_type"]
    if kind in drawing.PROCESSORS or (kind.startswith("qwen") and "vision_config" in config):
        token = "<|image_pad|>" if kind.startswith("qwen") else "<image>"
        processor = drawing.PROCESSORS.get(kind, drawing.QWEN_PROCESSOR)
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        template = drawing.TEMPLATE.replace("<image>", token)
        drawing._with_images(folder, [token], colours | processor, template)
    return folder


@functools.cache
def recorded():
    """The bytes of each file, by case and name."""
    cases = {}
    with tarfile.open(RECORDED) as archive:
        for entry in archive:
            case, name = entry.name.split("/")
            cases.setdefault(case, {})[name] = archive.extractfile(entry).read()
    return cases


def write_case(folder, case, model="model-F32.gguf"):
    """The model's file, with its projector beside it."""
    folder.mkdir(exist_ok=True)
    files = recorded()[case]
    if "mmproj-F32.gguf" in files:
        (folder / "mmproj-F32.gguf").write_bytes(files["mmproj-F32.gguf"])
    (folder / "model-F32.gguf").write_bytes(files[model])
    return folder / "model-F32.gguf"


def source_of(folder, case):
    return write_source(folder, **json.loads(recorded()[case]["source.json"]))


class Contents(NamedTuple):
    values: dict
    tensors: dict  # arrays, or (the bytes of blocks, their type)

    @classmethod
    def read(cls, file):
        reader = gguf.GGUFReader(file)
        values = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        return cls(values, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})

    def changed(self, values=(), tensors=()):
        """None removes one."""
        merged = self.values | dict(values), self.tensors | dict(tensors)
        return Contents(*({k: v for k, v in each.items() if v is not None} for each in merged))

    def write(self, file, **options):
        file.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(file, self.values["general.architecture"], **options)
        for key, value in self.values.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file

    def quantized(self, kinds=QUANTS):
        """With random blocks in every matrix that can have them, of each type in turn."""
        tensors = {}
        for index, (name, tensor) in enumerate(self.tensors.items()):
            sizes = {kind: gguf.GGML_QUANT_SIZES[Type[kind]][0] for kind in kinds}
            fitting = [kind for kind in kinds if tensor.shape[-1] % sizes[kind] == 0]
            if fitting and tensor.ndim > 1 and name.endswith(".weight"):
                by_size = [kind for kind in fitting if sizes[kind] == sizes[fitting[-1]]]
                tensors[name] = random_blocks(by_size[index % len(by_size)], tensor.shape, index)
        return self.changed(tensors=tensors)

    def dequantized(self):
        blocks = {name: each for name, each in self.tensors.items() if isinstance(each, tuple)}
        return self.changed(tensors={n: gguf.quants.dequantize(*t) for n, t in blocks.items()})


def random_blocks(kind, shape, seed=0):
    """Every bit is random, but for factors that keep the weights finite and small."""
    draw, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    data = draw.integers(256, size=(math.prod(shape) // block, size), dtype=np.uint8)
    factors = _FACTORS.get(kind, [0])
    largest = {"Q6_K": 4e-5, "Q8_0": 1e-3}.get(kind, 2e-4 if block > 32 else 1e-2)
    data.view(np.float16)[:, factors] = draw.uniform(-largest, largest, (len(data), len(factors)))
    return data.reshape(*shape[:-1], -1), Type[kind]
