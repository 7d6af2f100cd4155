"""Block-quantized matrices, fused and sharded, against the same weights in float32."""

import zlib
from dataclasses import dataclass

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file

import cases
import tiny
from block_formats import FORMATS, random_blocks
from jaxinfer_convert import source
from jaxinfer_convert.blocks import BlockTensor
from scoring import SHARDED_XLA, rewritten, scores

REORDERED = msgspec.structs.replace(FORMATS["AWQ"], block=32, reordered=True)
MIXED = {
    "embed_tokens": FORMATS["Q6_K"],
    "q_proj": FORMATS["Q4_K"],
    "k_proj": FORMATS["Q4_K"],
    "v_proj": FORMATS["Q5_0"],
    "o_proj": FORMATS["Q5_K"],
    "gate_proj": REORDERED,
    "down_proj": REORDERED,
    "lm_head": FORMATS["Q8_0"],
    ".w1.": FORMATS["NVFP4"],
    ".w3.": FORMATS["NVFP4"],
    ".w2.": REORDERED,
    ".gate.": FORMATS["Q8_0"],
}
# With three heads of 32, a second device has padding, and shards begin inside super-blocks.
SIZES = {"hidden_size": 288, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32}
SIZES |= {"intermediate_size": 352, "num_hidden_layers": 1}


@dataclass(frozen=True)
class RandomTensor(BlockTensor):
    def read_blocks(self):
        return random_blocks(self.format, *self.shape, seed=zlib.crc32(self.name.encode()))


def write_llama(folder, **sizes):
    return tiny.write_model(folder, **SIZES | sizes)


def write_mixtral(folder):
    shapes = tiny.llama_shapes(tiny.LLAMA | SIZES)
    for theirs, own in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
        shape = shapes.pop(f"model.layers.0.mlp.{theirs}_proj.weight")
        for expert in range(3):
            shapes[f"model.layers.0.block_sparse_moe.experts.{expert}.{own}.weight"] = shape
    shapes["model.layers.0.block_sparse_moe.gate.weight"] = 3, SIZES["hidden_size"]
    return tiny.write_model(folder, shapes=shapes, **cases.FAMILIES["mixtral"] | SIZES)


def both_scores(folder, monkeypatch, **options):
    """Of the quantized model, and of its weights in float32."""
    tensors = source.stored_tensors(folder)
    for name, tensor in tensors.items():
        if fmt := next((MIXED[key] for key in MIXED if key in name), None):
            tensors[name] = RandomTensor(tensor.file, name, tensor.shape, "blocks", 0, format=fmt)

    def widen(stored):
        stored |= {name: np.array(tensors[name].read()) for name in load_file(tensor.file)}

    expected = scores(rewritten(folder, folder.with_name("wide"), widen))
    monkeypatch.setattr(source, "stored_tensors", lambda _: dict(tensors))
    return scores(folder, dtype="float32", **options), expected


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_llama, SHARDED_XLA),
        (write_mixtral, {}),
        pytest.param(write_llama, {"tensor_parallel_size": 4}, marks=pytest.mark.slow),
        pytest.param(write_mixtral, SHARDED_XLA, marks=pytest.mark.slow),
        pytest.param(
            write_mixtral,
            {"tensor_parallel_size": 2, "enable_expert_parallel": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mix_of_formats_is_served_exactly(tmp_path, monkeypatch, write, options):
    ours, expected = both_scores(write(tmp_path / "model"), monkeypatch, **options)
    np.testing.assert_allclose(ours, expected, atol=2e-4)


@pytest.mark.slow
def test_a_matrix_whose_shards_split_every_block_is_widened(tmp_path, monkeypatch, caplog):
    folder = write_llama(tmp_path / "model", num_attention_heads=4, head_dim=24)
    ours, expected = both_scores(folder, monkeypatch, tensor_parallel_size=4)
    assert "attention/out/kernel and 0 more matrices are widened" in caplog.text
    np.testing.assert_allclose(ours, expected, atol=2e-4)
