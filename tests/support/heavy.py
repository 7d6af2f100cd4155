"""Requests that once stalled or ended the server, by name. They fit a context of 2,048."""

import json
import random
import string


def _words(count, length):
    draw = random.Random(0)
    return ["".join(draw.choices(string.ascii_letters, k=length)) for _ in range(count)]


def ref_chain(length):
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


def _formed(**form):
    return {"prompt": "a", "structured_outputs": form}


def _empty_objects():
    return b'{"prompt": [' + b"{}," * ((16 << 20) // 3 - 10) + b"{}]}"


GAVE_UP = 499  # the client left before the answer came
MANY = ["a"] * 4096
# How many are sent at once, the body, and the statuses that each may get.
HEAVY = {
    "chain of $refs": (1, lambda: _formed(json=ref_chain(1000)), {200, 400}),
    "runaway regex": (1, lambda: _formed(regex="a?" * 30_000), {400}),
    "ambiguous grammar": (
        1,
        lambda: (
            _formed(grammar="start: s\ns: s s | s s s | /[a-z ]/")
            | {"n": 8, "min_tokens": 200, "max_tokens": 200}
        ),
        {200, 500, GAVE_UP},
    ),
    "stop strings": (
        1,
        lambda: {"prompt": MANY, "stop": _words(1024, 1024), "max_tokens": 1},
        {200},
    ),
    "allowed ids": (1, lambda: {"prompt": MANY[:60], "allowed_token_ids": [5] * 2_000_000}, {400}),
    "bad words": (
        4,
        lambda: {"prompt": MANY, "bad_words": _words(1024, 60), "max_tokens": 1},
        {200},
    ),
    "empty objects": (8, _empty_objects, {400}),
    "many arrays": (8, lambda: {"prompt": "a", "user": [[]] * 1_000_000}, {200, 429}),
    "long texts": (8, lambda: {"prompt": "ab, " * 4_000_000}, {400, 429}),
    "medium texts": (8, lambda: {"prompt": "a," * 250_000}, {400}),
    "scored prompt": (
        1,
        lambda: {"prompt": [5] * 2000, "n": 16, "echo": True, "logprobs": 20},
        {200},
    ),
    "product": (1, lambda: {"prompt": [5] * 2000, "n": 1024, "echo": True, "logprobs": 20}, {400}),
    "many choices": (1, lambda: {"prompt": "a", "n": 1024, "max_tokens": 16}, {200}),
}


def encoded(name):
    body = HEAVY[name][1]()
    return body if isinstance(body, bytes) else json.dumps(body).encode()
