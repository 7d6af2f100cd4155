"""Weights and KV of 8 bits."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import cases
import families
import tiny
from jaxinfer import CheckpointError, StartupError
from jaxinfer.kernels.weight import W8A8_ROWS, Weight
from jaxinfer.kernels.xla.matmul import XlaMatmul
from jaxinfer_convert.locate import convert_model, open_model
from jaxinfer_convert.quantization import quantize
from scoring import SHARDED_XLA, rewritten, scores

FP8 = ml_dtypes.float8_e4m3fn
PUBLISHED = {
    "blocks": (
        {"quant_method": "fp8", "weight_block_size": [16, 24]},
        "weight_scale_inv",
        (16, 24),
    ),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", (999, 999)),
    "channels": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}},
        },
        "weight_scale",
        (1, 999),
    ),
}


def round_to_int8(tensors):
    for name, weight in tensors.items():
        if weight.ndim == 2 and not name.endswith("moe.gate.weight"):
            scale = np.abs(weight).max(1, keepdims=True) / 127
            tensors[name] = np.round(weight / scale) * scale


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("odd-sizes", {}),
        pytest.param("tied-with-biases", {"tensor_parallel_size": 4}, marks=pytest.mark.slow),
        pytest.param("mixtral", {}, marks=pytest.mark.slow),
        pytest.param("mixtral", SHARDED_XLA, marks=pytest.mark.slow),
    ],
)
def test_int8_equals_the_rounded_weights_at_load_and_at_conversion(tmp_path, case, options):
    source = cases.write_case(tmp_path / "source", case)
    expected = scores(rewritten(source, tmp_path / "rounded", round_to_int8), **options)
    options = options | {"quantize_activations": False}
    np.testing.assert_allclose(scores(source, quantization="int8", **options), expected, atol=5e-3)
    convert_model(str(source), tmp_path / "out", None, None, "auto", "int8")
    np.testing.assert_allclose(scores(tmp_path / "out", **options), expected, atol=5e-3)


@pytest.mark.slow
def test_rounded_inputs_cost_a_real_model_little(smollm_folder):
    exact, rounded = (
        scores(smollm_folder, quantization="int8", quantize_activations=rounds, max_model_len=128)
        for rounds in (False, True)
    )
    assert abs(rounded - exact).mean() < 0.2


def publish(tiny_folder, tmp_path, layout):
    """An FP8 model, and the same numbers in float32. One projection is left wide."""
    config, leaf, (rows, columns) = PUBLISHED[layout]
    wide = {}

    def narrow(tensors):
        for name in [name for name in tensors if "proj" in name and "1.self_attn.k" not in name]:
            weight = tensors[name]
            blocks = -(-len(weight) // rows), -(-weight.shape[1] // columns)
            scale = np.float32(
                np.random.RandomState(0).uniform(1, 3, blocks) * abs(weight).max() / 448
            )
            each = scale.repeat(rows, 0).repeat(columns, 1)[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / each).astype(FP8)
            tensors[name.replace("weight", leaf)] = (
                scale.reshape(()) if layout == "tensor" else scale
            )
            tensors[name.replace("weight", "input_scale")] = np.ones(1, np.float32)
            wide[name] = np.float32(tensors[name]) * each

    published = rewritten(tiny_folder, tmp_path / "fp8", narrow, quantization_config=config)
    return published, rewritten(
        tiny_folder, tmp_path / "wide", lambda tensors: tensors.update(wide)
    )


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("blocks", {}),
        # Served as stored; the shards begin inside blocks.
        pytest.param("blocks", SHARDED_XLA, marks=pytest.mark.slow),
        ("tensor", {}),
        pytest.param("channels", SHARDED_XLA, marks=pytest.mark.slow),
    ],
)
def test_published_fp8_loads_exactly(tiny_folder, tmp_path, caplog, layout, options):
    published, wide = publish(tiny_folder, tmp_path, layout)
    assert len(open_model(str(published)).spec.quantization.paths) == 13
    np.testing.assert_allclose(scores(published, **options), scores(wide, **options), atol=1e-4)
    assert "rounded again" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_experts_in_block_fp8_are_served_as_stored(tmp_path, caplog, whole):
    source = cases.write_case(tmp_path / "source", "qwen3_moe")
    published, wide = publish(source, tmp_path, "blocks")
    options = SHARDED_XLA | {"enable_expert_parallel": whole}
    with caplog.at_level("INFO"):
        ours = scores(published, **options)
    assert "float32 weights as fp8" in caplog.text
    np.testing.assert_allclose(ours, scores(wide, **options), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SHARDED_XLA])
def test_latent_attention_in_block_fp8_loads_exactly(tmp_path, options):
    """A block of `kv_b_proj` spans parts of a head's key and of its value."""
    source = families.write_case(tmp_path / "source", "deepseek_v3")
    published, wide = publish(source, tmp_path, "blocks")
    assert "layers/0/attention/value/kernel" in open_model(str(published)).spec.quantization.paths
    np.testing.assert_allclose(scores(published, **options), scores(wide, **options), atol=1e-4)


@pytest.mark.parametrize("fmt", ["int8", "fp8"])
def test_only_large_products_round_their_inputs_and_each_row_alone(fmt):
    draw, backend = np.random.RandomState(0), XlaMatmul(np.dtype("float32"), (fmt,), on_cpu=True)
    values, scales = quantize(np.float32(draw.randn(64, 24)), fmt, axis=0)
    weight = Weight(backend.pack(values, fmt), scales[0], fmt, 64, 24, allows_8_bit_inputs=True)
    x = np.float32(draw.randn(W8A8_ROWS, 64))
    x[1], x[2] = 1e6 * x[1], np.nan
    rounded, row_scales = quantize(x, fmt, axis=1)
    for rows, inputs in [(W8A8_ROWS, np.float32(rounded) * row_scales), (W8A8_ROWS - 1, x)]:
        result = backend.matmul(jnp.asarray(x[:rows]), weight, rows) / row_scales[:rows]
        expected = (inputs @ (np.float32(values) * scales) / row_scales)[:rows]
        np.testing.assert_allclose(result, expected, atol=0.01)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t, name: t.pop(name), "needs one of"),
        (lambda t, name: t.update({name: np.ones((3, 3), np.float32)}), "does not fit"),
    ],
)
def test_fp8_without_its_scales_is_refused(tiny_folder, tmp_path, edit, words):
    def narrow(tensors):
        name = "model.layers.0.mlp.up_proj.weight"
        tensors |= {name: tensors[name].astype(FP8), f"{name}_scale": np.ones(1, np.float32)}
        edit(tensors, f"{name}_scale")

    folder = tiny.write_model(tmp_path, narrow, quantization_config={"quant_method": "fp8"})
    with pytest.raises(CheckpointError, match=words):
        open_model(str(folder))


@pytest.mark.slow
def test_fp8_weights_and_pages_stay_close(tiny_folder):
    with pytest.raises(StartupError, match="Use --quantization int8"):
        tiny.start(tiny_folder, quantization="fp8")
    exact = scores(tiny_folder)
    for options in ({"quantization": "fp8", "attention_backend": "xla"}, {"kv_cache_dtype": "fp8"}):
        assert 1e-3 < np.abs(scores(tiny_folder, **options) - exact).mean() < 0.25
