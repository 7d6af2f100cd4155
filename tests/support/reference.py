"""transformers as the oracle. Run this file to record its outputs in tests/expected/ again.

With names of `families.TINY` as arguments, it records only those.
"""

import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.numpy import load_file

import cases
import drawing
import families
import tiny
from serving import SMOLLM


def load(folder, dtype=torch.float32):
    # The faster paths leave out soft caps, and need aligned sizes.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options = plain if "tiny" in str(folder) else {}
    models = _auto_model(transformers.AutoConfig.from_pretrained(folder))
    model, found = models.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not found["missing_keys"], found
    return model


def _auto_model(config):
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def saved_shapes(settings):
    """The tensors that transformers saves for a family."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with tempfile.TemporaryDirectory() as folder:
        _auto_model(config).from_config(config).save_pretrained(folder)
        tensors = load_file(Path(folder) / "model.safetensors")
    return {name: tensor.shape for name, tensor in sorted(tensors.items())}


def family_outputs(name):
    case = families.TINY[name]
    shapes = {key: list(shape) for key, shape in case.layout(saved_shapes(case.config)).items()}
    return {"shapes": shapes} | tiny_outputs(name, partial(families.write_case, shapes=shapes))


def tiny_outputs(name, write=cases.write_case):
    """Every pass has the full length, on which dynamic and longrope frequencies depend."""
    with tempfile.TemporaryDirectory(prefix="tiny") as folder:
        model = load(write(Path(folder), name))
    start = len(cases.TINY_PROMPT)
    ids = cases.TINY_PROMPT + [0] * cases.TINY_REPLY
    for position in range(start, len(ids)):
        scores = logprobs(model, ids)
        ids[position] = int(scores[position - 1, : tiny.VOCABULARY].argmax())
    chosen = scores[range(len(ids) - 1), ids[1:]]
    return {"tokens": ids[start:], "logprobs": [round(value, 5) for value in chosen.tolist()]}


def penalized_replies():
    """Greedy replies of the tiny Llama, for each repetition penalty."""
    with tempfile.TemporaryDirectory(prefix="tiny") as folder:
        model = load(tiny.write_model(Path(folder)))
    prompt, unknown = cases.TINY_PROMPT, list(range(tiny.VOCABULARY, model.config.vocab_size))
    options = {"max_new_tokens": 60, "eos_token_id": -1, "suppress_tokens": unknown}
    replies = {
        str(penalty): model.generate(torch.tensor([prompt]), repetition_penalty=penalty, **options)
        for penalty in (1.3, 0.8)
    }
    return {penalty: ids[0, len(prompt) :].tolist() for penalty, ids in replies.items()}


@torch.no_grad()
def greedy(model, ids, count):
    tokens, scores, cache = [], [], None
    for _ in range(count):
        out = model(torch.tensor([tokens[-1:] or ids]), past_key_values=cache, logits_to_keep=1)
        best = out.logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        scores.append(round(float(best.values), 5))
        cache = out.past_key_values
    return {"tokens": tokens, "logprobs": scores}


def real_outputs(folder):
    model = load(folder)
    return {str(len(p)): greedy(model, p, cases.REAL_REPLY) for p in cases.real_prompts(folder)}


def tiny_vision_outputs(name):
    """The tensors that transformers saves, and its scores of a prompt with two images."""
    models = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(**copy.deepcopy(drawing.CONFIGS[name]))
    with tempfile.TemporaryDirectory() as folder:
        models.from_config(config).save_pretrained(folder)
        shapes = {
            key: list(t.shape) for key, t in load_file(Path(folder) / "model.safetensors").items()
        }
        model = models.from_pretrained(
            drawing.write_model(Path(folder), name, shapes), dtype=torch.float32
        )
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    settings = drawing.PROCESSORS[name]
    if name == "llava":
        pixels = transformers.CLIPImageProcessorPil(**settings)
        processor = transformers.LlavaProcessor(
            pixels, tokenizer, 4, "default", num_additional_image_tokens=1
        )
    else:
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil(**settings), tokenizer, 16
        )
    inputs = processor(
        images=[drawing.tiny_images()],
        text="user: <image><image>What is it?</s>",
        return_tensors="pt",
    )
    with torch.no_grad():
        scores = model(**inputs).logits[0].log_softmax(-1)
    ids = inputs["input_ids"][0].tolist()
    chosen = scores[range(len(ids) - 1), ids[1:]].tolist()
    return {
        "shapes": dict(sorted(shapes.items())),
        "tokens": ids,
        "logprobs": [round(value, 5) for value in chosen],
    }


@torch.no_grad()
def whole_image_outputs(name):
    """Scores of a prompt with several images, and of the greedy reply that `generate` gives."""
    with tempfile.TemporaryDirectory(prefix="tiny") as folder:
        model = load(drawing.write_qwen(Path(folder), name))
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    # The whole processor needs torchvision, for video.
    processor = transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(drawing.QWEN_PROCESSOR))
    pixels = processor(drawing.whole_images(), return_tensors="pt")
    runs = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"])
    text = "".join(f"<|vision_start|>{run}<|vision_end|>" for run in runs)
    prompt = tokenizer(f"user: {text}What is it?</s>", return_tensors="pt")["input_ids"]

    def inputs(ids):
        return {"input_ids": ids, "mm_token_type_ids": (ids == 300).int(), **pixels}

    unknown = list(range(tiny.VOCABULARY, model.config.text_config.vocab_size))
    options = {"max_new_tokens": drawing.QWEN_REPLY, "eos_token_id": -1, "suppress_tokens": unknown}
    ids = model.generate(**inputs(prompt), **options)
    scores = model(**inputs(ids)).logits[0].log_softmax(-1)
    chosen = scores[range(ids.shape[1] - 1), ids[0, 1:]].tolist()
    return {"tokens": ids[0].tolist(), "logprobs": [round(value, 5) for value in chosen]}


def _write(name, outputs):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items()]
    (cases.EXPECTED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _record_the_rest():
    from jaxinfer_convert import hub

    _write("vision", {name: tiny_vision_outputs(name) for name in drawing.CONFIGS})
    _write("penalties", penalized_replies())
    _write("tensors", {name: saved_shapes(config) for name, config in cases.FAMILIES.items()})
    _write("tiny", {name: tiny_outputs(name) for name in cases.TINY_MODELS | cases.FAMILIES})
    _write(
        "smollm",
        real_outputs(hub.download(SMOLLM, hub.fetch_config(SMOLLM, None, None).name, None)),
    )


if __name__ == "__main__":
    families.RECORDED.mkdir(exist_ok=True)
    for family in sys.argv[1:] or families.TINY:
        _write(f"families/{family}", family_outputs(family))
        if family in drawing.QWEN_MODELS:
            _write(f"families/{family}_images", whole_image_outputs(family))
    if not sys.argv[1:]:
        _record_the_rest()
