"""Comparing an engine whose weights were updated with a fresh one."""

import shutil
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

import cases
import tiny
from jaxinfer import SamplingParams

PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def start(folder, **options):
    return tiny.start(folder, **{"max_model_len": cases.TINY_LENGTH} | options)


def bits(llm):
    """The tokens and the logprobs of a prompt that is scored, and of one that may be cached."""
    unscored = SamplingParams(seed=1, max_tokens=2, logprobs=0)
    results = [llm.generate(cases.TINY_PROMPT, params)[0] for params in (unscored, PARAMS)]
    return [(result.outputs[0].token_ids, cases.logprobs_of(result)) for result in results]


def trained(folder, out, is_changed=lambda name: True):
    """Writes a copy of the model with some tensors changed, and returns those."""
    shutil.copytree(folder, out)
    tensors = load_file(folder / "model.safetensors")
    changed = {name: _nudged(name, old) for name, old in tensors.items() if is_changed(name)}
    save_file(tensors | changed, out / "model.safetensors")
    return changed


def _nudged(name, tensor):
    factors = np.random.RandomState(zlib.crc32(name.encode()) + 1).uniform(0.5, 1.5, tensor.shape)
    return (tensor * factors).astype(tensor.dtype)
