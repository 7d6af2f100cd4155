"""Against outputs recorded from transformers by reference.py."""

import numpy as np
import pytest

import cases
import tiny
from jaxinfer import LLM, SamplingParams
from serving import SMOLLM


def check_tiny(folder, name, **options):
    if not (folder / "config.json").exists():
        cases.write_case(folder, name)
    llm = tiny.start(folder, max_model_len=cases.TINY_LENGTH, **options)
    params = SamplingParams(
        temperature=0, max_tokens=cases.TINY_REPLY, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    # Beside other prompts, so that it is cut into uneven chunks.
    result = llm.generate([tiny.prompt(5, 1), cases.TINY_PROMPT, tiny.prompt(21, 2)], params)[1]
    expected = cases.expected("tiny")[name]
    assert result.outputs[0].token_ids == expected["tokens"]
    np.testing.assert_allclose(cases.logprobs_of(result), expected["logprobs"], atol=1e-3)


# Other quick tests run these, or families that have all that they have.
ELSEWHERE = {"llama", "head-dim", "linear", "yarn", "odd-sizes", "mpt", "mistral", "qwen3"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in ELSEWHERE else [])
        for name in cases.TINY_MODELS | cases.FAMILIES
    ],
)
def test_tiny_model_matches_transformers(tmp_path, name):
    check_tiny(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "backend", "tp_size", "block_size"),
    [
        ("odd-sizes", "xla", 1, 5),
        pytest.param("tied-with-biases", "cpu", 2, 24, marks=pytest.mark.slow),
        pytest.param("tied-with-biases", "xla", 4, 16, marks=pytest.mark.slow),  # copied KV heads
        pytest.param("odd-sizes", "cpu", 3, 7, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "xla", 2, 16, marks=pytest.mark.slow),
        ("odd-sizes", "cpu", 2, 16),  # one query head is padding
        ("mpt", "cpu", 4, 16),  # one device has only padding
        *(pytest.param(name, "cpu", 2, 16, marks=pytest.mark.slow) for name in cases.FAMILIES),
        *(pytest.param(name, "xla", 1, 16, marks=pytest.mark.slow) for name in cases.FAMILIES),
    ],
)
def test_any_backend_mesh_and_page_size(tmp_path, name, backend, tp_size, block_size):
    check_tiny(
        tmp_path,
        name,
        attention_backend=backend,
        tensor_parallel_size=tp_size,
        block_size=block_size,
    )


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_internlm2_equals_the_same_weights_laid_out_as_llama(tmp_path, tp_size):
    renames = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }

    def lay_out(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            parts = [tensors.pop(f"{layer}.self_attn.{x}_proj.weight") for x in "qkv"]
            by_kv_head = np.concatenate([part.reshape(2, -1, 64) for part in parts], 1)
            tensors[f"{layer}.attention.wqkv.weight"] = by_kv_head.reshape(-1, 64)
        for old, new in renames.items():
            tensors |= {name.replace(old, new): tensors.pop(name) for name in list(tensors)}

    family = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": False}
    folder = tiny.write_model(tmp_path, lay_out, **family, **cases.TINY_MODELS["dynamic"])
    check_tiny(folder, "dynamic", tensor_parallel_size=tp_size)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}),
        ("mistral", {"attention_backend": "xla", "tensor_parallel_size": 2}),
    ],
)
def test_freed_windows_stay_exact_through_hits_preemption_and_drafts(tmp_path, name, options):
    """The pool cannot hold even one of these sequences whole."""
    cases.write_case(tmp_path, name)
    blocks, length = {"gemma3": 16, "mistral": 11}[name], cases.TINY_LENGTH
    llm = tiny.start(tmp_path, max_model_len=length, block_size=4, num_blocks=blocks, **options)
    params = SamplingParams(temperature=0, max_tokens=cases.TINY_REPLY, ignore_eos=True, logprobs=0)
    expected = cases.expected("tiny")[name]
    results = llm.generate(cases.TINY_PROMPT, params) + llm.generate(
        [cases.TINY_PROMPT] * 8, params
    )
    assert [result.num_cached_tokens for result in results[:2]] == [0, 68]
    for result in results:
        assert result.outputs[0].token_ids == expected["tokens"]
        np.testing.assert_allclose(
            cases.logprobs_of(result), expected["logprobs"][-cases.TINY_REPLY :], atol=1e-3
        )
    stats = tiny.stats(llm)
    assert (stats.preemptions > 0, stats.used_blocks) == (True, 0)
    assert (stats.draft_tokens > 0) == ("speculative_config" in options)


@pytest.mark.parametrize(
    ("backend", "tp_size"), [("cpu", 2), pytest.param("xla", 4, marks=pytest.mark.slow)]
)
def test_expert_parallelism(tmp_path, backend, tp_size):
    """Five experts, so that the last device has padding."""
    options = {"attention_backend": backend, "tensor_parallel_size": tp_size}
    check_tiny(tmp_path, "qwen3_moe", enable_expert_parallel=True, **options)


class TestRealModelInFloat32:
    params = SamplingParams(temperature=0, max_tokens=cases.REAL_REPLY, ignore_eos=True, logprobs=0)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        return LLM(
            SMOLLM, dtype="float32", tensor_parallel_size=1, num_blocks=320, max_model_len=4096
        )

    def check(self, results):
        for result in results:
            expected = cases.expected("smollm")[str(len(result.prompt_token_ids))]
            assert result.outputs[0].token_ids == expected["tokens"]
            np.testing.assert_allclose(cases.logprobs_of(result), expected["logprobs"], atol=1e-3)

    def salted(self, prompts, salt):
        return [
            {"prompt_token_ids": ids, "cache_salt": f"{salt}{i}"} for i, ids in enumerate(prompts)
        ]

    @pytest.mark.slow
    def test_alone(self, llm, smollm_folder):
        for prompt in self.salted(cases.real_prompts(smollm_folder)[:-1], "alone"):
            self.check(llm.generate(prompt, self.params))

    def test_batched_and_chunked_and_then_cached(self, llm, smollm_folder):
        prompts = self.salted(cases.real_prompts(smollm_folder), "batch")
        for cached in ([0] * 7, [0, 0, 0, 16, 128, 592, 3984]):
            results = llm.generate(prompts, self.params)
            assert [result.num_cached_tokens for result in results] == cached
            self.check(results)

    @pytest.mark.slow
    def test_preempted(self, llm, smollm_folder):
        """The prompts fill the pool to the last page, and then the replies need more."""
        *_, short, _, _, medium, _ = cases.real_prompts(smollm_folder)
        before = tiny.stats(llm).preemptions
        self.check(llm.generate(self.salted([short] * 16 + [medium] * 8, "full"), self.params))
        assert tiny.stats(llm).preemptions > before
        assert tiny.stats(llm).used_blocks == 0
