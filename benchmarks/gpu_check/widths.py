"""A few layers of a published model at their full width, against transformers on the same device.

The weights are random, and go through the converter and a checkpoint as a user's do.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np

import cases
import tiny
from gpu_check.common import open_device, torch_device
from gpu_check.shapes import WIDE_MODELS
from jaxinfer import SamplingParams

# The longest prompt takes two steps, and its decodes split their context.
PROMPTS, TINY_PROMPTS, REPLY = (7, 150, 1200), (7, 30), 24
STEP_TOKENS = 1024
# Of the error that transformers itself has in bfloat16, and of the logprobs of a tie.
ERROR_RATIO, NEAR_TIE = 1.5, 0.15


def compare(is_tiny, name):
    if not (device := torch_device(is_tiny)):
        return
    platform = open_device(is_tiny).platform
    prompts = [tiny.prompt(length, length) for length in (TINY_PROMPTS if is_tiny else PROMPTS)]
    params = SamplingParams(
        temperature=0, max_tokens=REPLY, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    with tempfile.TemporaryDirectory() as folder:
        write_random(Path(folder), tiny.LLAMA if is_tiny else WIDE_MODELS[name], device)
        llm = tiny.start(
            folder,
            first_bucket=True,
            attention_backend=platform,  # so that nothing falls back
            max_model_len=max(map(len, prompts)) + REPLY,
            max_num_batched_tokens=STEP_TOKENS,
            num_blocks=128,
        )
        results = llm.generate(prompts, params)
        texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
        exact, rounded = (
            reference_logprobs(folder, dtype, device, texts) for dtype in ("float32", "bfloat16")
        )
    tokens = np.concatenate([text[1:] for text in texts])
    exact_own, rounded_own = (table[range(len(tokens)), tokens] for table in (exact, rounded))
    ours = np.concatenate([cases.logprobs_of(result) for result in results])
    error, peer_error = np.abs(ours - exact_own).mean(), np.abs(rounded_own - exact_own).mean()
    in_reply = np.concatenate([np.arange(1, len(text)) >= len(text) - REPLY for text in texts])
    gaps = (exact[:, : tiny.VOCABULARY].max(1) - exact_own)[in_reply]
    print(
        f"Logprobs are {error:.4f} from transformers' in float32, and its own in bfloat16 are "
        f"{peer_error:.4f}. {(gaps == 0).sum()} of {len(gaps)} greedy tokens are its best, and "
        f"the others within {gaps.max():.3f} of it"
    )
    assert error < ERROR_RATIO * peer_error
    assert gaps.max() < NEAR_TIE


def write_random(folder, config, device):
    import torch
    import transformers

    ids = {key: tiny.LLAMA[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config) | ids, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)


def reference_logprobs(folder, dtype, device, texts):
    """[all tokens but each text's first, vocabulary]"""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).to(device)
    with torch.no_grad():
        logits = [model(torch.tensor([text], device=device)).logits[0, :-1] for text in texts]
    return torch.cat(logits).float().log_softmax(-1).cpu().numpy()
