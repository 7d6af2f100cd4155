"""A GGUF file's vocabulary gives the ids, the prompts and the chat format of its source."""

import base64
import json
import random
from pathlib import Path

import mistral_common
import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

import tiny
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.frontend.assets import load_chat_template, load_tokenizer
from jaxinfer.frontend.chat.renderer import Chat, load_renderer
from jaxinfer.frontend.tokenizers.detokenizer import decode
from jaxinfer_convert.gguf.header import Header
from jaxinfer_convert.gguf.pre_tokenizers import PRE_TOKENIZERS
from jaxinfer_convert.gguf.tokenizer import Vocabulary

MISTRAL = Path(mistral_common.__file__).with_name("data")
PARTS = [
    *["Hello", "HTTPServer", "camelCase", "I'LL", "don't", "naïve", "e\u0301", "Ünï", "привет"],
    *["你好", "世界です", "한국어", "नमस्ते", "🦙", "\x00", "7", "2024", "3.14159", "٣٤", "²"],
    *[
        " ",
        " ",
        " ",
        "  ",
        "     ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        "...",
        "/",
        "=>",
        "'",
        "_",
    ],
]
_draw = random.Random(0)
TEXTS = ["".join(_draw.choices(PARTS, k=_draw.randint(1, 12))) for _ in range(400)]


def vocabulary(architecture="llama", template=None, **own):
    values = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | (template or {})
    header = Header(Path("a.gguf"), values | {"general.architecture": architecture}, {})
    return Vocabulary(header, 1 << 18)


def loaded(folder, vocabulary):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary.pipeline()))
    (folder / "tokenizer_config.json").write_text(json.dumps(vocabulary.config()))
    return load_tokenizer(folder)


def byte_level(folder):
    """As llama.cpp's converter writes it. That takes any <|token|> for a control token."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)

    def kind(text):
        if text not in added:
            return TokenType.NORMAL
        is_control = added[text]["special"] or (text[1] in "|｜" and text[-2] in "|｜")
        return TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    merges = [m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]]
    types = list(map(kind, tokens))
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": types,
        "merges": merges,
    }


def pieces(name, *added):
    """A SentencePiece model, and what llama.cpp's converter writes for it."""
    model = sentencepiece.SentencePieceProcessor(str(MISTRAL / name))
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.BYTE: model.is_byte,
    }
    ids = list(range(model.vocab_size()))
    types = [next((kind for kind in tests if tests[kind](i)), TokenType.NORMAL) for i in ids]
    return model, {
        "model": "llama",
        "tokens": model.id_to_piece(ids) + [text for text, _ in added],
        "token_type": types + [kind for _, kind in added],
        "scores": model.get_score(ids) + [-1000.0] * len(added),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "unknown_token_id": 0,
    }


def test_smollm_s_ids(smollm_folder, tmp_path):
    own = byte_level(smollm_folder) | {"pre": "smollm", "eos_token_id": 2}
    ours, theirs = loaded(tmp_path, vocabulary(**own)), load_tokenizer(smollm_folder)
    assert (ours.token_bytes, ours.control_ids) == (theirs.token_bytes, theirs.control_ids)
    for text in [*TEXTS, "<|im_start|>user\n Hi <|im_end|> 12"]:
        assert ours.encode(text, True) == theirs.encode(text, True)


def test_sentencepiece_s_ids(tmp_path):
    """As in transformers, a text that begins with a space gets no second one."""
    model, own = pieces("mistral_instruct_tokenizer_240323.model.v3")
    ours = loaded(tmp_path, vocabulary(**own))
    for text in (text.lstrip(" ") for text in TEXTS):
        assert ours.encode(text, True) == [1, *model.encode(text)]
        assert decode(ours, model.encode(text)) == text
    assert ours.encode("[INST] Hi[/INST]") == [3, *model.encode("Hi"), 4]
    assert ours.encode(ours.escape("[INST]")) == model.encode("[INST]")


def test_phi3_s_markers_swallow_white_space(tmp_path):
    added = ("<|user|>", TokenType.CONTROL), ("[PAD32001]", TokenType.UNKNOWN)
    model, own = pieces("tokenizer.model.v1", *added)
    ours = loaded(tmp_path, vocabulary("phi3", **own, add_bos_token=False))
    assert ours.encode("<|user|>\nHi", True) == [32000, *model.encode("Hi")]
    assert len(ours.token_bytes) == 32001


def test_without_a_space_prefix_and_with_user_defined_tokens(tmp_path):
    _, own = pieces("tokenizer.model.v1", ("<table>", TokenType.USER_DEFINED))
    words = vocabulary(**own, add_space_prefix=False, add_eos_token=True)
    ours = loaded(tmp_path, words)
    assert ours.encode("Hi<table> Hi", True) == [1, words.ids["Hi"], 32000, words.ids["▁Hi"], 2]
    assert "<table>" not in ours.control_ids


def test_llava_s_own_release_gets_an_image_token(tmp_path):
    words = vocabulary(**pieces("tokenizer.model.v1")[1])
    assert words.image_token("<image>", may_borrow=True) == 0
    assert loaded(tmp_path, words).encode("<image>") == [0]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], [300, 301]),
        (["<|end|>", "<|user|>"], [300]),
        (["<|end|>", "<|return|>", "<|call|>"], [301, 302]),
    ],
)
def test_every_end_of_a_turn_is_an_eos(tiny_folder, added, ends):
    own = byte_level(tiny_folder)
    own |= {"tokens": own["tokens"] + added, "token_type": own["token_type"] + [3] * len(added)}
    assert vocabulary(**own, eos_token_id=tiny.EOS).eos_ids() == [tiny.EOS, *ends]


def test_named_templates_are_kept(tiny_folder, tmp_path):
    templates = {
        "tokenizer.chat_template": tiny.TEMPLATE,
        "tokenizer.chat_templates": ["terse"],
        "tokenizer.chat_template.terse": "{{ messages[0].content }}{{ eos_token }}",
    }
    own = byte_level(tiny_folder) | {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    tokenizer = loaded(tmp_path, vocabulary(template=templates, **own))
    assert tokenizer.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    for name, key in (
        (None, "tokenizer.chat_template"),
        ("terse", "tokenizer.chat_template.terse"),
    ):
        assert load_chat_template(tmp_path, name, tokenizer).source == templates[key]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("add_bos", [False, True])
def test_a_chat_has_the_bos_that_the_file_asks_for(tiny_folder, tmp_path, start, add_bos):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    own = byte_level(tiny_folder) | {"bos_token_id": tiny.BOS, "add_bos_token": add_bos}
    tokenizer = loaded(tmp_path, vocabulary(template=template, **own))
    renderer = load_renderer(tmp_path, None, tokenizer, FrontendConfig())
    text, add_special_tokens, *_ = renderer.render(Chat([{"role": "user", "content": "Hi"}]))
    assert tokenizer.encode(text, add_special_tokens).count(tiny.BOS) == bool(start or add_bos)


def test_calls_are_found_from_the_file_s_template(tiny_folder, tmp_path):
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
    )
    own, added = byte_level(tiny_folder), ["<tool_call>", "</tool_call>", "<|turn>"]
    own |= {"tokens": own["tokens"] + added, "token_type": own["token_type"] + [4] * 3}
    tokenizer = loaded(tmp_path, vocabulary(template={"tokenizer.chat_template": source}, **own))
    found = load_renderer(tmp_path, None, tokenizer, FrontendConfig()).chat_format
    assert (found.calls.name, found.is_native) == ("hermes", True)
    assert [token in tokenizer.control_ids for token in added] == [False, False, True]


def words_of(steps, text):
    model = {"type": "BPE", "vocab": {}, "merges": []}
    pipeline = tokenizers.Tokenizer.from_str(json.dumps({"pre_tokenizer": steps, "model": model}))
    return [word for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "camelCase|'|LL|Ġ20245|Ġ|Ġa|!/|Ċ"),
        ("smollm", "camelCase|'|LL|Ġ|2|0|2|4|5|Ġ|Ġa|!/|Ċ"),
        ("llama-bpe", "camelCase|'LL|Ġ|202|45|Ġ|Ġa|!/Ċ"),
        ("qwen2", "camelCase|'LL|Ġ|2|0|2|4|5|Ġ|Ġa|!/Ċ"),
        ("tekken", "camel|Case|'LL|Ġ|2|0|2|4|5|Ġ|Ġa|!/Ċ"),
        ("gpt-4o", "camel|Case'LL|Ġ|202|45|Ġ|Ġa|!/Ċ"),
        ("kimi-k2", "camel|Case'LL|Ġ|202|45|Ġ|Ġa|!/Ċ"),
        ("deepseek-v3", "camelCase|'LL|Ġ|202|45|Ġ|Ġa|!/Ċ"),
        ("deepseek-coder", "camelCase|'|LL|Ġ|2|0|2|4|5|Ġ|Ġa|!/|Ċ"),
        ("deepseek-llm", "camelCase|'|LL|Ġ|2|0|2|4|5|Ġ|Ġa|!/|Ċ"),
    ],
)
def test_each_pre_tokenizer_s_words(name, words):
    assert words_of(PRE_TOKENIZERS[name].steps(), "camelCase'LL 20245  a!/\n") == words.split("|")


@pytest.mark.slow
def test_tekken_s_ids(tmp_path):
    theirs = Tekkenizer.from_file(MISTRAL / "tekken_240911.json")
    listed = json.loads((MISTRAL / "tekken_240911.json").read_text())["vocab"][: 131072 - 1000]
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    hidden = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(visible)))}
    ranked = [
        base64.b64decode(t["token_bytes"]).decode("latin-1").translate(hidden) for t in listed
    ]
    ranks = {token: rank for rank, token in enumerate(ranked)}
    splits = [(t[:cut], t[cut:]) for t in ranked for cut in range(1, len(t))]
    pairs = [pair for pair in splits if pair[0] in ranks and pair[1] in ranks]
    pairs.sort(key=lambda pair: (ranks["".join(pair)], ranks[pair[0]]))
    own = {
        "tokens": [f"<SPECIAL_{index}>" for index in range(1000)] + ranked,
        "token_type": [3] * 1000 + [1] * len(ranked),
        "merges": list(map(" ".join, pairs)),
    }
    ours = loaded(tmp_path, vocabulary(**own, model="gpt2", pre="tekken", bos_token_id=1))
    for text in TEXTS:
        assert ours.encode(text, True) == theirs.encode(text, bos=True, eos=False)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "theirs"),
    [("gpt-2", "GPT2"), ("mpt", "GPTNeoX"), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")],
)
def test_words_are_those_of_transformers(name, theirs):
    import transformers

    saved = json.loads(getattr(transformers, f"{theirs}Tokenizer")().backend_tokenizer.to_str())
    assert bool(saved["normalizer"]) == PRE_TOKENIZERS[name].nfc
    for text in TEXTS:
        assert words_of(PRE_TOKENIZERS[name].steps(), text) == words_of(
            saved["pre_tokenizer"], text
        )
