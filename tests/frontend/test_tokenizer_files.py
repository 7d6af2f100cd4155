"""What a tokenizer's side files say about its tokens."""

import json
import re
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from jaxinfer.frontend.assets import load_chat_template, load_tokenizer
from jaxinfer.frontend.tokenizers import phrases
from jaxinfer.frontend.tokenizers.detokenizer import decode
from jaxinfer_convert.errors import CheckpointError

TEXTS = [
    "a <repo_name> b<new>  c <other>[PAD]",
    "</s>[INST] hi </s> there<s>",
    " Cafe\u0301's 1234,\n\n  DON'T<|endoftext|>x<|im_end|>",
]


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """Small ones, by layout. `<repo_name>` is the plain piece 3 in each."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("bytes", "merges", "llama2")}
    pieces = ["<unk>", "<s>", "</s>", "<repo_name>", "<|endoftext|>"]

    def trained(splitter, alphabet):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = splitter
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=600, special_tokens=pieces, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(TEXTS, trainer)
        tokenizer = tokenizers.Tokenizer(tokenizer.model)
        tokenizer.add_special_tokens(pieces[:3])
        return tokenizer

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = trained(splitter, splitter.alphabet())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folders["bytes"] / "tokenizer.json"))
    tokenizer.model.save(str(folders["merges"]))
    # As Llama 2 was published: a normalizer puts a space before each stretch of text.
    tokenizer, steps = trained(tokenizers.pre_tokenizers.Metaspace(), []), tokenizers.normalizers
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 1)]
    )
    tokenizer.save(str(folders["llama2"] / "tokenizer.json"))
    return folders


REPO = {"content": "<repo_name>", "special": True}
OWN = {i: {"content": text, "special": True} for i, text in enumerate(["<unk>", "<s>", "</s>"])}
ADDED = [
    {3: REPO},
    {3: REPO | {"special": False, "lstrip": True}},
    {2: OWN[2] | {"rstrip": True}},
    {901: {"content": "<other>"}, 900: {"content": "<new>"}},
]
TOKEN_FILES = [
    *({"tokenizer_config": {"added_tokens_decoder": OWN | added}} for added in ADDED),
    {
        "tokenizer_config": {
            "additional_special_tokens": ["<new>", "<repo_name>"],
            "pad_token": "[PAD]",
        }
    },
    {"tokenizer_config": {"extra_special_tokens": ["<repo_name>"]}},
    {"tokenizer_config": {"extra_special_tokens": {"repo": "<repo_name>", "new_token": "<new>"}}},
    {"special_tokens_map": {"eos_token": {"content": "<repo_name>", "normalized": False}}},
    {"special_tokens_map": {"additional_special_tokens": ["<repo_name>"]}},
    {"added_tokens": {"<repo_name>": 3, "<new>": 900}},
]
SETTINGS = [
    {},
    {"legacy": False},
    {"legacy": True},
    {"add_prefix_space": False},
    {"add_prefix_space": True},
    {"add_bos_token": False, "add_eos_token": True},
    {"add_bos_token": True, "bos_token": "<s>"},
]
LAYOUTS = [
    ("bytes", "llama", "PreTrainedTokenizerFast"),
    ("bytes", "llama", "LlamaTokenizerFast"),  # as DeepSeek's distillations have it
    ("bytes", "gpt2", None),
    ("merges", "gpt2", None),
    ("merges", "llama", "GPT2Tokenizer"),
    ("merges", "qwen2", "Qwen2Tokenizer"),
    ("llama2", "llama", "LlamaTokenizer"),
    ("llama2", "mistral", "LlamaTokenizer"),
    ("llama2", "phi3", "LlamaTokenizer"),
]


@pytest.mark.oracle
@pytest.mark.parametrize(("layout", "model_type", "class_name"), LAYOUTS)
def test_side_files_count_as_in_transformers(
    vocabularies, tmp_path, layout, model_type, class_name
):
    from transformers import AutoTokenizer

    for index, files in enumerate(TOKEN_FILES + [{"tokenizer_config": own} for own in SETTINGS]):
        folder = shutil.copytree(vocabularies[layout], tmp_path / str(index))
        config = {"tokenizer_class": class_name} | files.get("tokenizer_config", {})
        write(folder, **files | {"tokenizer_config": config}, config={"model_type": model_type})
        ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
        for text in TEXTS:
            ids = theirs.encode(text)
            assert ours.encode(text, add_special_tokens=True) == ids, (files, text)
        assert ours.named_tokens.items() >= theirs.special_tokens_map.items(), files
        assert ours.special_ids == {i for i, t in theirs.added_tokens_decoder.items() if t.special}


@pytest.mark.oracle
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{"add_eos_token": True}, {"legacy": False}])
def test_sentencepiece_spaces_as_in_transformers(
    sentencepiece_folder, tmp_path, model_type, settings
):
    from transformers import AutoTokenizer

    shutil.copy(sentencepiece_folder / "tokenizer.model", tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "pad_token": "[PAD]"}
    write(tmp_path, tokenizer_config=config | settings, config={"model_type": model_type})
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("hi</s>[INST] a[PAD]", " x</s> y"):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)


@pytest.mark.oracle
def test_gpt2_from_its_vocab_and_merges(tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained("openai-community/gpt2")
    theirs.backend_tokenizer.model.save(str(tmp_path))
    write(tmp_path, config={"model_type": "gpt2"})
    ours = load_tokenizer(tmp_path)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)
        assert decode(ours, ours.encode(text)) == text
    template = load_chat_template(tmp_path, "{{ eos_token }}", ours)
    assert template.render([]) == theirs.eos_token == "<|endoftext|>"


@pytest.mark.parametrize("layout", ["bytes", "merges", "llama2"])
def test_a_token_that_only_the_config_lists_is_a_control_token(vocabularies, tmp_path, layout):
    folder = shutil.copytree(vocabularies[layout], tmp_path / "files")
    added = {3: REPO, 900: {"content": "<new>", "normalized": False}}
    write(folder, tokenizer_config={"added_tokens_decoder": added})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<repo_name>") == [3]
    ids = tokenizer.encode(f"<repo_name>{tokenizer.escape('<repo_name>')}<new>")
    assert (ids[0], ids.count(3), ids[-1]) == (3, 1, len(tokenizer.token_bytes) - 1)


def test_sentencepiece_gets_the_special_tokens_that_it_lacks(sentencepiece_folder, tmp_path):
    shutil.copy(sentencepiece_folder / "tokenizer.model", tmp_path)
    write(tmp_path, tokenizer_config={"additional_special_tokens": ["<new>"], "pad_token": "[PAD]"})
    assert load_tokenizer(tmp_path).encode("<new>[PAD]") == [32001, 32000]


def test_a_setting_that_tokenizer_json_overrules_is_logged(tmp_path, caplog):
    tiny.write_tokenizer(tmp_path)
    write(tmp_path, tokenizer_config={"add_bos_token": False})
    assert load_tokenizer(tmp_path).encode("a", add_special_tokens=True)[0] == tiny.BOS
    assert "add_bos_token disagrees" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("merges.txt", "#version: 0.2\na b c", "line 2"),
        ("merges.txt", "", "no merges"),
        ("vocab.json", '{"a": "1"}', "no integer"),
        ("merges.txt", "no such", "do not fit together"),
        ("tokenizer_config.json", '{"tokenizer_class": "CTRLTokenizer"}', "Add the tokenizer.json"),
    ],
)
def test_unusable_merges_are_refused(vocabularies, tmp_path, name, content, words):
    folder = shutil.copytree(vocabularies["merges"], tmp_path / "files")
    (folder / name).write_text(content)
    with pytest.raises(CheckpointError, match=words):
        load_tokenizer(folder)


@given(st.lists(st.text("a|(", min_size=1, max_size=4), min_size=1), st.text("a|(b"))
def test_phrases_match_as_a_plain_alternation_does(words, text):
    plain = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phrases, "_WINDOW", 2)
        assert phrases.Phrases(words).sub("<{}>".format, text) == re.sub(plain, r"<\g<0>>", text)
