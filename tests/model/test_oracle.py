"""Live comparisons with transformers."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece

import cases
import drawing
from jaxinfer import LLM, SamplingParams
from jaxinfer.executor.sampler_launcher import SamplerLauncher
from jaxinfer.executor.sampling_inputs import ROW
from jaxinfer.frontend.assets import load_chat_template, load_tokenizer
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer
from serving import SMOLLM

pytestmark = pytest.mark.oracle

TEXTS = [
    "The capital of France is Paris.",
    " leading space,  two spaces\n\nand\ttabs ",
    "你好，世界 😀 Привет 👩‍👩‍👧 ꙮ",
    "<s>[INST] hi [/INST] there</s> again<|im_end|>\n<|im_start|>",
    "\ndef f(x):\n        return 1234567 * x",
]


@pytest.fixture(scope="module")
def reference():
    import reference

    return reference


def assert_same_outputs(live, recorded):
    assert live["tokens"] == recorded["tokens"]
    np.testing.assert_allclose(live["logprobs"], recorded["logprobs"], atol=2e-4)


@pytest.mark.parametrize("name", cases.TINY_MODELS | cases.FAMILIES)
def test_recorded_tiny_outputs_are_those_of_transformers(reference, name):
    assert_same_outputs(reference.tiny_outputs(name), cases.expected("tiny")[name])


def test_recorded_penalized_replies_are_those_of_transformers(reference):
    assert reference.penalized_replies() == cases.expected("penalties")


def test_recorded_real_outputs_are_those_of_transformers(reference, smollm_folder):
    for length, live in reference.real_outputs(smollm_folder).items():
        assert_same_outputs(live, cases.expected("smollm")[length])


def engine_logits(monkeypatch, model, ids, **options):
    """The whole rows of logits that the real step hands to the sampler."""
    seen, launch = {}, SamplerLauncher._launch

    def launch_and_read(launcher, stage, words, chosen, **inputs):
        launched = launch(launcher, stage, words, chosen, **inputs)
        if stage == "head":
            logits = np.array(launcher._state["logits"])
            seen.update(zip(words.view(ROW)["position"].ravel(), logits, strict=False))
        return launched

    monkeypatch.setattr(SamplerLauncher, "_launch", launch_and_read)
    llm = LLM(model, tensor_parallel_size=1, num_blocks=64, max_model_len=1024, **options)
    llm.generate(ids, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return np.stack([seen[position] for position in range(1, len(ids) + 1)])


def test_float32_logits_agree(reference, smollm_folder, monkeypatch):
    import torch

    ids = cases.real_prompts(smollm_folder)[-2]
    with torch.no_grad():
        expected = reference.load(smollm_folder)(torch.tensor([ids])).logits[0].numpy()
    error = np.abs(engine_logits(monkeypatch, SMOLLM, ids, dtype="float32") - expected).max()
    print(f"largest difference in a logit: {error:.1e}")
    assert error < 1e-3


def test_default_path_is_as_close_to_float32_as_transformers_bfloat16(
    reference, smollm_folder, monkeypatch
):
    import torch

    ids = cases.real_prompts(smollm_folder)[-2]
    exact = reference.logprobs(reference.load(smollm_folder), ids)
    theirs = reference.logprobs(reference.load(smollm_folder, torch.bfloat16), ids)
    ours = torch.tensor(engine_logits(monkeypatch, SMOLLM, ids)).log_softmax(-1)
    our_kl, their_kl = ((exact.exp() * (exact - q)).sum(-1).mean() for q in (ours, theirs))
    print(f"mean KL from float32: ours {our_kl:.1e}, transformers' bfloat16 {their_kl:.1e}")
    assert our_kl <= their_kl


@pytest.fixture(params=["byte-level", "tokenizer.model", "legacy", "converted", "tiny"])
def tokenizer_pair(request, smollm_folder, sentencepiece_folder, tiny_folder, tmp_path):
    from transformers import AutoTokenizer

    folder = {"byte-level": smollm_folder, "tiny": tiny_folder}.get(request.param)
    if folder is None:
        folder = shutil.copytree(sentencepiece_folder, tmp_path / "files")
        config = {
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
            "legacy": request.param == "legacy",
            "chat_template": "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
            "{{ m.content | trim }}{{ eos_token }}{% endfor %}",
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if request.param == "converted":
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder := tmp_path / "json")
    return folder, load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("text", TEXTS)
def test_ids_and_added_text_equal_the_reference(tokenizer_pair, text):
    folder, ours, theirs = tokenizer_pair
    ids = theirs.encode(text, add_special_tokens=False)
    if "  " in text and not (folder / "tokenizer.json").exists():
        # transformers' conversion merges runs of spaces in another order than SentencePiece does.
        model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        assert ours.encode(text) == model.encode(text.removeprefix(" "))
    else:
        assert ours.encode(text) == ids
        if not text.startswith("<s>"):  # where transformers would have two
            assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)
    for skip in (True, False):
        whole = theirs.decode(ids, skip_special_tokens=skip)
        for cut in range(len(ids)):
            before = theirs.decode(ids[:cut], skip_special_tokens=skip)
            if "\ufffd" not in before:
                detokenizer = Detokenizer(ours, ids[:cut], skip)
                assert before + "".join(map(detokenizer.add, ids[cut:])) == whole


@pytest.mark.parametrize("continued", [False, True])
def test_chat_ids_equal_the_reference(tokenizer_pair, continued):
    folder, ours, theirs = tokenizer_pair
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " Hi 你好\n"},
        {"role": "assistant", "content": "Well, "},
    ]
    options = {"add_generation_prompt": not continued, "continue_final_message": continued}
    prompt = load_chat_template(folder, None, ours).render(messages, **options)
    assert ours.encode(prompt) == theirs.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_other_real_models_give_the_same_greedy_text(reference, model):
    from transformers import AutoTokenizer

    tokenizer, theirs = AutoTokenizer.from_pretrained(model), reference.load(model)
    llm = LLM(model, dtype="float32", num_blocks=64, max_model_len=512, max_num_batched_tokens=64)
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    for result in llm.generate(["The meaning of life is", cases.real_text()[:600]], params):
        tokens = reference.greedy(theirs, tokenizer.encode(result.prompt), 20)["tokens"]
        assert result.outputs[0].text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("name", drawing.CONFIGS)
def test_recorded_vision_outputs_are_those_of_transformers(reference, name):
    assert_same_outputs(reference.tiny_vision_outputs(name), cases.expected("vision")[name])


@pytest.mark.parametrize(
    "sizes",
    [[(900, 200)], pytest.param([(640, 480), (97, 301), (2100, 2100)], marks=pytest.mark.slow)],
)
def test_smolvlm_gives_the_same_tokens_and_greedy_text(sizes):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(drawing.SMOLVLM)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(
        drawing.SMOLVLM, dtype=torch.float32
    )
    llm = LLM(
        drawing.SMOLVLM, dtype="float32", tensor_parallel_size=1, max_model_len=2048, num_blocks=128
    )

    def inputs(image):
        turn = [
            {
                "role": "user",
                "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}],
            }
        ]
        text = processor.apply_chat_template(turn, add_generation_prompt=True)
        return processor(text=text, images=[image], return_tensors="pt")

    for size in [
        (1, 1),
        (3000, 2),
        (512, 513),
        (2048, 513),
        (1023, 4097),
        (333, 1331),
        (1000, 750),
    ]:
        rendered = llm._processor.renderer.render(Chat(drawing.ask(image := drawing.sketch(*size))))
        assert (
            llm._processor.tokenizer.encode(rendered.text) == inputs(image)["input_ids"][0].tolist()
        )
    for image in (drawing.sketch(*size) for size in sizes):
        (ours,) = llm.chat(drawing.ask(image), SamplingParams(temperature=0, max_tokens=12))
        expected = theirs.generate(**inputs(image), max_new_tokens=12, do_sample=False)[0].tolist()
        assert ours.prompt_token_ids + ours.outputs[0].token_ids == expected
