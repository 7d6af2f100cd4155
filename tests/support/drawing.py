"""Generated images, and tiny vision models made without torch."""

import base64
import io
import json

import numpy as np
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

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


def write_model(folder, name, shapes):
    tiny.write_model(folder, shapes=shapes, **CONFIGS[name])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    places = [f"<row_{row}_col_{column}>" for row in "12" for column in "12"]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *places])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[name]))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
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
