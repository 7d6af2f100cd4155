"""Beam search, against transformers."""

import itertools

import numpy as np
import pytest

import cases
import families
import tiny
from fake_executor import POISON, expected_beams, fake_engine
from jaxinfer import LLM, BeamSearchParams, RequestError, SamplingParams
from scheduler_run import Run

BEAMS = {"use_beam_search": True}


def test_beams_share_their_pages_and_compute_each_token_once():
    run = Run(fake_engine(64, step_tokens=64))
    added, most = run.add([0, 1, 2] * 16, 9, n=4, **BEAMS), 0
    for _ in range(3):  # the prompt, and its last block for the other beams
        run.step()
    while run.engine.has_requests:
        assert all(sequence.uncomputed <= 1 for sequence in run.engine.scheduler.running)
        most = max(most, run.engine.stats().used_blocks)
        run.step()
    assert 12 + 4 <= most <= 12 + 4 * 2
    assert run.engine.stats().preemptions == 0
    assert [beam.token_ids for beam in run.deltas.choices(added)] == expected_beams(added)


def test_an_abort_or_a_fault_ends_every_choice():
    run = Run(fake_engine(64))
    aborted, broken = (run.add([token], 30, n=2, best_of=3, **BEAMS) for token in (1, POISON))
    for _ in range(9):
        run.step()
    run.collect(run.engine.abort(aborted))
    reasons = [[each.finish_reason for each in run.deltas.choices(r)] for r in (aborted, broken)]
    assert reasons == [["abort"] * 2, ["error"] * 2]
    assert run.engine.stats().used_blocks == 0


def check_against_rescoring(llm):
    """A wrong copy of a page or a state would change a later token's logprob."""
    prompts = [tiny.prompt(21, 1), tiny.prompt(3, 2)]
    results = llm.beam_search(prompts, BeamSearchParams(3, 24, ignore_eos=True))
    for beam in itertools.chain.from_iterable(result.sequences for result in results):
        (again,) = llm.generate(beam.tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
        pairs = zip(again.prompt_logprobs[-24:], beam.tokens[-24:], strict=True)
        assert beam.cum_logprob == pytest.approx(sum(t[k].logprob for t, k in pairs), abs=2e-3)
    assert tiny.stats(llm).used_blocks == 0


def test_a_fork_continues_as_its_parent_would(tiny_llm):
    check_against_rescoring(tiny_llm)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", ["gemma4_e2b", "qwen3_5", "deepseek_v3"])
def test_forks_of_windows_states_and_latents(tmp_path, name, backend):
    options = {"attention_backend": backend, "tensor_parallel_size": 2, "block_size": 4}
    folder = families.write_case(tmp_path, name)
    check_against_rescoring(tiny.start(folder, max_model_len=cases.TINY_LENGTH, **options))


def test_a_stop_string_ends_a_beam(tiny_llm):
    def replies(**options):
        params = SamplingParams(n=3, max_tokens=12, length_penalty=0, **BEAMS, **options)
        return tiny_llm.generate("Hi", params)[0].outputs

    stop = replies()[0].text[2]
    best = replies(stop=stop)[0]
    assert (best.stop_reason, stop in best.text) == (stop, False)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7}, {"repetition_penalty": 1.1}, {"early_stopping": 2}, {"best_of": 20}],
    ids=str,
)
def test_what_beams_cannot_follow_is_refused(tiny_llm, options):
    with pytest.raises(RequestError, match="|".join([*options, "--max-logprobs 21"])):
        tiny_llm.generate("Hi", SamplingParams(**BEAMS, **options))


def theirs(model, prompt, width, stop_ids, max_tokens, **options):
    import torch

    rows = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        **options,
    )
    replies = rows[:, len(prompt) :].tolist()
    ends = (next((i + 1 for i, t in enumerate(r) if t in stop_ids), None) for r in replies)
    return [reply[:end] for reply, end in zip(replies, ends, strict=True)]


@pytest.mark.oracle
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -0.5])
def test_the_replies_are_those_of_transformers(
    tiny_folder, tiny_llm, length_penalty, early_stopping
):
    """With few tokens allowed, beams often end, and at many lengths."""
    import reference

    model, lengths = reference.load(tiny_folder), set()
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    for seed in range(6):
        draw, width = np.random.RandomState(seed), 2 + seed % 4
        allowed, prompt = draw.choice(250, 9, replace=False).tolist(), tiny.prompt(5 + seed, seed)
        stop_ids, least = allowed[: 1 + seed % 2], seed % 3
        masks = {"allowed_token_ids": allowed, "stop_token_ids": stop_ids, "min_tokens": least}
        params = SamplingParams(n=width, max_tokens=14, **BEAMS, **masks, **options)
        ours = [reply.token_ids for reply in tiny_llm.generate(prompt, params)[0].outputs]
        masks = {"suppress_tokens": [*set(range(320)) - {*allowed}], "min_new_tokens": least}
        assert ours == theirs(model, prompt, width, stop_ids, 14, **masks, **options)
        lengths |= set(map(len, ours))
    assert len(lengths) > 2 or length_penalty == 2  # which keeps every beam to the end


@pytest.mark.slow
@pytest.mark.oracle
def test_smollm2_s_beams_are_those_of_transformers(smollm_folder):
    import reference

    model, llm = (
        reference.load(smollm_folder),
        LLM(smollm_folder, dtype="float32", max_model_len=256),
    )
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    texts = ["Once upon a time", chat("What is the capital of France?"), chat("Name a fruit.")]
    for width, penalty in [(4, 1.0), (2, 2.0), (8, 0.0)]:
        results = llm.beam_search(texts, BeamSearchParams(width, 32, length_penalty=penalty))
        for prompt, result in zip(map(llm.get_tokenizer().encode, texts), results, strict=True):
            ours = [beam.tokens[len(prompt) :] for beam in result.sequences]
            assert ours == theirs(model, prompt, width, [2], 32, length_penalty=penalty)
