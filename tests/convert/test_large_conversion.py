import json
import math
import os
import shutil
import subprocess

import pytest

import published
import tiny
from serving import JAXINFER, environment

pytestmark = pytest.mark.slow


def test_conversion_streams(tmp_path):
    config = published.LLAMA_8B | {"num_hidden_layers": 15}
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    header, size = {}, 0
    for name, shape in tiny.llama_shapes(config).items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text, noise = json.dumps(header).encode(), os.urandom(1 << 24)
    try:
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(noise[: size - start] for start in range(0, size, len(noise)))
        process = subprocess.Popen(
            [*JAXINFER, "convert", folder, tmp_path / "out"], env=environment()
        )
        _, status, usage = os.wait4(process.pid, 0)
        written = sum(file.stat().st_size for file in (tmp_path / "out").rglob("*"))
    finally:
        shutil.rmtree(tmp_path)
    peak, largest = usage.ru_maxrss * 1024, 2 * config["vocab_size"] * config["hidden_size"]
    print(f"{size / 1e9:.1f} GB, largest tensor {largest / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB")
    assert status == 0
    assert written > size > 8e9
    assert peak < 1e9 + 2 * largest
