"""Comparing a model with an edited copy of it."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

import cases
import tiny
from jaxinfer import SamplingParams

SHARDED_XLA = {"tensor_parallel_size": 2, "attention_backend": "xla"}


def scores(folder, **options):
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, logprobs=0)
    return np.array(
        cases.logprobs_of(tiny.start(folder, **options).generate(cases.TINY_PROMPT, params)[0])[:-1]
    )


def rewritten(source, folder, edit, **settings):
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder
