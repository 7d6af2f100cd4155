"""For the formats of tool calls: a tokenizer with their markers, a parser and a grammar."""

import itertools
import json

from tokenizers import Tokenizer

import tiny
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.detection import FORMATS, THINKING
from jaxinfer.frontend.chat.parser import ReplyLayout, ReplyParser
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.grammar.interpreter import Interpreter
from jaxinfer.frontend.grammar.messages import Advance, Compile, Release, Verify
from jaxinfer.frontend.grammar.reply import reply_grammar

_MARKERS = {
    *(marker for form in FORMATS for marker in (*form.tokens, *form.ends)),
    *(marker for thinking in THINKING.values() for marker in ReplyLayout(thinking).markers),
}
# In every real vocabulary, the tags of keys and functions are plain text.
SPECIAL = sorted(
    marker
    for marker in _MARKERS
    if marker[0] + marker[-1] in ("<>", "[]")
    and marker.count("<") < 2
    and marker not in ("</parameter>", "</function>", "</invoke>")
)

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": -5}, "label": {"type": "string"}},
    "required": ["x"],
}
SCHEMA = {
    "type": "object",
    "$defs": {"point": POINT, "id": {"type": "string", "pattern": "^[0-9]+$"}},
    "properties": {
        "text": {"type": "string"},
        "zip": {"$ref": "#/$defs/id"},
        "truth": {"type": "string"},
        "empty": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number", "maximum": 10},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "unit": {"enum": ["1", "it's", 2]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
        "free": {"type": "object"},
    },
    "required": ["text", "count"],
}
ARGUMENTS = {
    "text": ' if a < b:\n\tprint("é😀 {x}" + \'y\' + "\\n" + z, 1) </b>\n',
    "zip": "07001",
    "truth": "true",
    "empty": "",
    "count": -3,
    "ratio": 1.5,
    "flag": False,
    "maybe": None,
    "note": "12",
    "unit": "1",
    "points": [{"x": 1, "label": "it's\n"}, {"x": -2}],
    "free": {"a b": [True, None, 1e-07, "\0"], "x-y": {}},
}
FUNCTIONS = [
    {"name": "fs.write-file", "description": "Writes", "parameters": SCHEMA},
    {"name": "ping", "description": "Pings", "parameters": {"type": "object", "properties": {}}},
]
CALLS = [("fs.write-file", ARGUMENTS), ("ping", {})]


def tool_config(functions=FUNCTIONS, choice="required", parallel=True):
    return ToolConfig.of([{"type": "function", "function": f} for f in functions], choice, parallel)


def layout_of(form, functions=FUNCTIONS):
    schemas = {function["name"]: function.get("parameters") for function in functions}
    return ReplyLayout(None, form, frozenset(schemas), schemas)


def write_tokenizer(folder, special=SPECIAL, **config):
    tiny.write_tokenizer(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(special))
    backend.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return load_tokenizer(folder)


def parse(chunks, layout, is_cut_off=False):
    """Runs of pieces, joined. A call's arguments stay text."""
    parser = ReplyParser(layout)
    *firsts, last = chunks or [""]
    pieces = [piece for chunk in firsts for piece in parser.feed(chunk, False)]
    pieces += parser.feed(last, True, is_cut_off)
    runs = itertools.groupby(pieces, lambda piece: piece.kind)
    return [(kind, "".join(text for _, text in run)) for kind, run in runs]


def message(pieces):
    """The reasoning, the answer and the calls."""
    texts = {kind: [text for k, text in pieces if k == kind] for kind, _ in pieces}
    arguments = map(json.loads, texts.get("arguments", ()))
    calls = list(zip(texts.get("call", ()), arguments, strict=True))
    return "".join(texts.get("reasoning", ())), "".join(texts.get("text", ())), calls


def same(first, second):
    """As `==`, but True is not 1, and 1 is not 1.0."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


class Grammars:
    """What a grammar's worker does, in this process."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self._worker = Interpreter(tokenizer, len(tokenizer.token_bytes), frozenset([tiny.EOS]))

    def compile(self, layout, tools, form=None):
        source = reply_grammar(self.tokenizer, layout, tools, form, "form").source()
        assert not self._worker.answer(Compile(source)).error
        return self

    def accepts(self, text):
        return not self._worker.answer(Verify(text, [])).error

    def sample(self, draw, limit=400):
        """A random reply that is keen to close what is open, or None if it grows too long."""
        data, tokens = self.tokenizer.token_bytes, []
        self._worker.answer(Release(0))
        for _ in range(limit):
            answer = self._worker.answer(Advance(0, tokens[-1:], ()))
            assert not answer.error
            bits = int.from_bytes(answer.allowed, "little")
            allowed = [token for token in range(len(data)) if bits >> token & 1]
            if tiny.EOS in allowed:
                return b"".join(data[token] for token in tokens).decode()
            closers = [t for t in allowed if data[t][:1] in b"\n\"'<>/]}),"]
            tokens.append(draw.choice(closers if closers and draw.random() < 0.5 else allowed))
        return None
