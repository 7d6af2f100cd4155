"""What a folder converts to, without the cost of writing it."""

import json
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from jaxinfer_convert import source, store
from jaxinfer_convert.locate import convert_model

QUERY = "model.layers.1.self_attn.q_proj"
DOWN, UP = np.float32(np.random.RandomState(0).randn(2, 4, 64))
LORA = {f"{QUERY}.lora_A.weight": DOWN, f"{QUERY}.lora_B.weight": UP.T.copy()}


def converted(folder, dtype="auto", quantization=None):
    """The spec, the parameters by path, and the assets' files by name."""
    found = []

    def keep(checkpoint, parameters, assets):
        found.extend([checkpoint.spec, dict(parameters), {str(k): v for k, v in assets.items()}])

    with mock.patch.object(store, "write", keep):
        convert_model(
            str(folder), folder.with_name(f"{folder.name}-out"), None, None, dtype, quantization
        )
    return found


def assert_converts_alike(folder, expected, atol=0):
    (spec, ours, _), (expected_spec, theirs, _) = converted(folder), converted(expected)
    assert spec == expected_spec
    for path, array in theirs.items():
        np.testing.assert_allclose(np.float32(ours[path]), np.float32(array), 0, atol, err_msg=path)


def edit_json(file, **values):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


def flip(file, position=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    file.write_bytes(data)


def write_adapter(folder, tensors=LORA, **settings):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]}
    edit_json(folder / source.ADAPTER_CONFIG, **config | settings)
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / source.ADAPTER_WEIGHTS)
    return folder
