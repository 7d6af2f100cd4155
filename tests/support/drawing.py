"""Generated images, and tiny vision models made without torch."""

import base64
import io
import json

import numpy as np
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

import families
import tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# It reads only lists of parts, as LLaVA's does.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
)
_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}
_TEXT = {key: value for key, value in tiny.LLAMA.items() if key != "architectures"} | {
    "max_position_embeddings": 512
}
CONFIGS = {
    "llava": {
        "image_token_index": 300,
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
    },
    "idefics3": {"image_token_id": 300, "vision_config": _TOWER, "scale_factor": 2},
}
CONFIGS = {name: own | {"model_type": name, "text_config": _TEXT} for name, own in CONFIGS.items()}
PROCESSORS = {
    "llava": {"crop_size": {"height": 32, "width": 32}, "size": {"shortest_edge": 32}},
    "idefics3": {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 64}},
}
QWEN_MODELS = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"  # of families.TINY
QWEN_PROCESSOR = {
    "size": {"shortest_edge": 256, "longest_edge": 5000},
    "patch_size": 4,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN_REPLY = 20


def write_qwen(folder, name, template=None, **processor):
    families.write_case(folder, name)
    marks = ["<|vision_start|>", "<|vision_end|>"]
    template = template or TEMPLATE.replace("<image>", "<|image_pad|>".join(marks))
    return _with_images(folder, ["<|image_pad|>", *marks], QWEN_PROCESSOR | processor, template)


def write_model(folder, name, shapes):
    tiny.write_model(folder, shapes=shapes, **CONFIGS[name])
    places = [f"<row_{row}_col_{column}>" for row in "12" for column in "12"]
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", *places]
    return _with_images(folder, tokens, PROCESSORS[name], TEMPLATE)


def _with_images(folder, tokens, processor, template):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


def sketch(width, height, seed=0):
    draw = np.random.RandomState(seed)
    image = Image.new("RGB", (width, height), "white")
    for colour in ("red", "blue", "green"):
        (x0, x1), (y0, y1) = (sorted(draw.uniform(0, side, 2)) for side in (width, height))
        ImageDraw.Draw(image).ellipse((x0, y0, x1, y1), colour)
    return image


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(data):
    data = data if isinstance(data, bytes) else encoded(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def ask(*images, text="What is it?", **settings):
    """Each is a URL, a file's bytes or an image."""
    urls = [item if isinstance(item, str) else data_url(item) for item in images]
    parts = [{"type": "image_url", "image_url": {"url": url, **settings}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def tiny_images():
    return [sketch(90, 31), sketch(50, 57, 1)]


def noise(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), "uint8"))


def whole_images():
    """One is wide, one is shrunk, one is a token wide, and one is enlarged."""
    return [noise(90, 31), sketch(150, 200), noise(9, 70), noise(7, 5)]
