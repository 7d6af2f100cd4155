"""Adapters, beams and embeddings on the tuned kernels, against the plain way on the same device."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import cases
import encoders
import tiny
from adapters import write_random
from gpu_check.common import open_device
from gpu_check.models import MEAN_ERROR, start
from jaxinfer import BeamSearchParams, LoRARequest, SamplingParams
from scoring import scores

SCORED = SamplingParams(max_tokens=0, prompt_logprobs=0, logprobs=0)
LEAST_COSINE = 0.999


def tuned(is_tiny):
    return {"dtype": "bfloat16", "attention_backend": open_device(is_tiny).platform}


def check_adapters(is_tiny):
    """Two in one batch, against each merged."""
    options = tuned(is_tiny)
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(base := Path(folder, "base"))
        folders = [write_random(Path(folder, str(seed)), base, seed) for seed in (1, 2)]
        requests = [LoRARequest(path.name, int(path.name), path) for path in folders]
        llm = tiny.start(base, enable_lora=True, max_loras=2, **options)
        results = llm.generate([cases.TINY_PROMPT] * 2, SCORED, lora_request=requests)
        for path, result in zip(folders, results, strict=True):
            merged = scores(shutil.copytree(base, path, dirs_exist_ok=True), **options)
            error = np.abs(cases.logprobs_of(result) - merged).mean()
            print(f"An adapter's logprobs are {error:.3f} from those of the merged model")
            assert error < MEAN_ERROR


def check_beams(is_tiny):
    """A beam that read a wrongly copied page would score otherwise than its text does."""
    llm, length = start("llama", is_tiny), 12
    (found,) = llm.beam_search([tiny.prompt(9)], BeamSearchParams(4, length, ignore_eos=True))
    rescored = llm.generate([beam.tokens for beam in found.sequences], SCORED)
    totals = [sum(cases.logprobs_of(result)[-length:]) for result in rescored]
    error = np.abs(np.subtract(totals, [beam.cum_logprob for beam in found.sequences])).max()
    print(f"Beams are at most {error / length:.3f} a token from their texts' scores")
    assert error / length < MEAN_ERROR / 2


def check_embeddings(is_tiny):
    options = tuned(is_tiny)
    with tempfile.TemporaryDirectory() as folder:
        model = encoders.with_pooling(encoders.write_encoder(Path(folder)))
        ours, reference = (
            np.array(encoders.embeddings(encoders.start(model, **each)))
            for each in (options, {"dtype": "float32", "attention_backend": "xla"})
        )
    cosine = (ours * reference).sum(1).min()
    print(f"Embeddings have a cosine of at least {cosine:.5f} with XLA's in float32")
    assert cosine > LEAST_COSINE
