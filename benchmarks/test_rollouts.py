"""Inside a trainer: new weights against a plain copy, and rollouts against Tunix's own sampler."""

import json
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxinfer
import tunix_models
from jaxinfer_convert import hub
from serving import SMOLLM

QUESTIONS = [
    "What is the capital of France?",
    "Say hello.",
    "Explain how a bicycle works.",
    "What is 12 + 30?",
    "Write a short story about a sailor who finds a map in an old bottle on the beach.",
    "Name a colour.",
    "Why is the sky blue?",
    "Translate 'good morning' into Spanish.",
]
GROUP, MAX_TOKENS = 4, 128


def download(name):
    return hub.download(name, hub.fetch_config(name, None, None).name, None)


def timed(work):
    def seconds(_):
        began = time.perf_counter()
        result = jax.block_until_ready(work())
        ended = time.perf_counter()
        del result  # after the clock, as freeing it is no part of the work
        return ended - began

    return seconds


def test_update_weights(alternate, report):
    folder = download("HuggingFaceTB/SmolLM2-360M-Instruct")
    tensors = load_file(folder / "model.safetensors")
    arrays = jax.tree.map(jnp.array, tensors)
    with jaxinfer.LLM(folder, load_format="dummy", max_model_len=512) as llm:
        *copies, from_jax, from_numpy = alternate(
            timed(lambda: jax.tree.map(jnp.copy, arrays)),
            timed(lambda: jax.tree.map(np.copy, tensors)),
            timed(lambda: llm.update_weights(arrays)),
            timed(lambda: llm.update_weights(tensors)),
        )
    for name, update, copy in zip(("JAX", "NumPy"), (from_jax, from_numpy), copies, strict=True):
        report(
            f"update from {name}: {update:.2f} s, {update / copy:.2f} times its copy's {copy:.2f} s"
        )


def test_against_tunix(alternate, report, tmp_path):
    """Both run in float32, in which Tunix is at its fastest on a CPU."""
    base = pytest.importorskip("tunix.rl.rollout.base_rollout", reason="run `make bench-tunix`")
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    folder, mesh = shutil.copytree(download(SMOLLM), tmp_path / "model"), tunix_models.mesh(1, 1)
    # Tunix's Llama has this base, whatever its config says.
    stated = json.loads((folder / "config.json").read_text()) | {"rope_theta": 1_000_000}
    (folder / "config.json").write_text(json.dumps(stated))
    heads = {"num_layers": 30, "num_kv_heads": 3, "head_dim": 64}
    sizes = {"vocab_size": 49152, "embed_dim": 576, "hidden_dim": 1536, "num_heads": 9}
    actor = tunix_models.load(folder, "llama", mesh, **heads, **sizes, weight_tying=True)
    tokenizer = tunix_models.tokenizer(folder)
    turns = ([{"role": "user", "content": text}] for text in QUESTIONS for _ in range(GROUP))
    prompts = [
        tokenizer.apply_chat_template(each, add_generation_prompt=True, tokenize=False)
        for each in turns
    ]
    config = base.RolloutConfig(max_tokens_to_generate=MAX_TOKENS, max_prompt_length=64)
    ours = jaxinfer.TunixRollout(
        folder,
        rollout_actor=actor,
        tokenizer=tokenizer,
        mesh=mesh,
        rollout_config=config,
        dtype="float32",
    )
    theirs = VanillaRollout(actor, tokenizer, base.CacheConfig(64 + MAX_TOKENS, **heads))
    lengths = {}

    def tokens_a_second(rollout):
        def run(number):
            config.seed = jax.random.key(number)
            ours.llm.reset_prefix_cache()  # as after each update
            began = time.perf_counter()
            with mesh:
                tokens = rollout.generate(prompts, config).tokens
            seconds = time.perf_counter() - began
            # Only ours lists the EOS.
            lengths[rollout] = [np.sum(np.asarray(row) != ours.eos_id()) for row in tokens]
            return sum(lengths[rollout]) / seconds

        return run

    fast, slow = alternate(tokens_a_second(ours), tokens_a_second(theirs))
    report(f"rollouts: {fast / slow:.2f} times Tunix's ({fast:.0f} and {slow:.0f} tokens a second)")
    for name, own in zip(("ours", "Tunix's"), lengths.values(), strict=True):
        report(f"lengths of {name}: {min(own)} to {max(own)}, {np.mean(own):.0f} on average")
