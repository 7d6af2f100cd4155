"""A file's vocabulary and chat templates, as the tokenizer files that transformers writes."""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json
from jaxinfer_convert.gguf.decoder import Values
from jaxinfer_convert.gguf.header import Header
from jaxinfer_convert.gguf.metadata import Metadata
from jaxinfer_convert.gguf.pre_tokenizers import BYTE_LEVEL, PRE_TOKENIZERS

MAX_TOKENS = 1 << 20
MAX_TOKEN_LENGTH = 4096  # characters
_SPACE = "▁"
_CONTROL = TokenType.CONTROL, TokenType.UNKNOWN
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file keeps only one of a model's EOS ids, so the others are known by their text.
_ENDS = (
    "<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|EOT|> <|return|> "
    "<|call|> <eos> <end_of_turn> <turn|> <|tool_response> <end_of_utterance>"
)
# Control tokens that a file may call user-defined: an early one, or so that llama.cpp prints them.
_MARKER = re.compile(r"<\|.+>|<.+\|>|<(start|end)_of_turn>")
_HARMLESS = r"\w+_token_id|token_type_count|clean_spaces|pre|scores|merges|add_space_prefix"
_OFF = dict.fromkeys(
    (
        "add_sep_token",
        "remove_extra_whitespaces",
        "normalizer.lowercase",
        "normalizer.strip_accents",
    ),
    (False,),
)


class Vocabulary:
    def __init__(self, header: Header, rows: int) -> None:
        """`rows` are those of the embedding."""
        self._meta = meta = Metadata(header, "tokenizer.ggml.")
        meta.require("model", "gpt2", "llama", "gemma4")
        tokens = meta.array("tokens", str)
        if len(tokens) > MAX_TOKENS or not all(len(t) <= MAX_TOKEN_LENGTH for t in tokens):
            meta.refuse(
                "tokens", f"the limit is {MAX_TOKENS}, of up to {MAX_TOKEN_LENGTH} characters"
            )
        self._types = meta.array("token_type", int, len(tokens))
        # llama.cpp fills the embedding's spare rows with these. Without them, none is sampled.
        self._tokens = {i: text for i, text in enumerate(tokens) if text not in ("", f"[PAD{i}]")}
        self.ids = {text: index for index, text in self._tokens.items()}
        if len(self.ids) < len(self._tokens) or not 0 < max(self._tokens, default=0) < rows:
            meta.refuse("tokens", f"they must differ, and fit the embedding's {rows} rows")
        named = set(map(self._id, ("bos", "eos", "eot", "eom")))
        for index, text in self._tokens.items():
            is_marker = self._types[index] == TokenType.USER_DEFINED and _MARKER.fullmatch(text)
            if is_marker or (index in named and re.fullmatch(r"[<\[].+[>\[\]]", text)):
                self._types[index] = TokenType.CONTROL

    def image_token(self, text: str, may_borrow: bool) -> int | None:
        """LLaVA's own release has none. It borrows the unknown token, which no text needs."""
        if may_borrow and text not in self.ids and "<unk>" in self.ids and "<0xFF>" in self.ids:
            self.ids[text] = self.ids.pop("<unk>")
            self._tokens[self.ids[text]] = text
        if text in self.ids:
            self._types[self.ids[text]] = TokenType.CONTROL
        return self.ids.get(text)

    def require_same(self, folder: Path) -> None:
        """The tokenizer of `folder` may differ in a few tokens, such as the added ones."""
        path = folder / "tokenizer.json"
        theirs = Config(read_json(path), path).section("model").section("vocab")
        same = sum(theirs.get(text) == index for text, index in self.ids.items())
        if same < 0.9 * len(self.ids):
            raise CheckpointError(
                f"--tokenizer has only {same} of the file's {len(self.ids)} tokens at their ids. "
                "Give the tokenizer of the model that the file was made from."
            )

    def eos_ids(self) -> list[int]:
        ends = _ENDS.split()
        if "<|call|>" in self.ids:  # in Harmony, this ends only one message of a reply
            ends.remove("<|end|>")
        known = [self.ids[text] for text in ends if text in self.ids]
        named = [index for index in map(self._id, ("eos", "eot", "eom")) if index is not None]
        return list(dict.fromkeys(named + [i for i in known if self._types[i] != TokenType.NORMAL]))

    def suppressed(self) -> list[int]:
        return self._meta.array("suppress_tokens", int) if self._meta.get("suppress_tokens") else []

    def config(self) -> Values:
        """tokenizer_config.json."""
        named = {f"{ours}_token": self._id(theirs) for ours, theirs in _NAMED.items()}
        config: Values = {
            name: self._tokens[index] if index is not None and self._is_added(index) else None
            for name, index in named.items()
        }
        meta = Metadata(self._meta.header, "tokenizer.chat_template")
        templates = {key[1:] or "default": meta.get(key) for key in meta.names() if key != "s"}
        for key in meta.names():
            if key != "s" and not isinstance(meta.get(key), str):
                meta.refuse(key, "it must be text")
        return config | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": templates,
            # llama.cpp adds one, so a file's template may leave it out.
            "add_bos_to_chats": self._added_ends() == (True, False),
        }

    def pipeline(self) -> Values:
        """tokenizer.json."""
        meta = self._meta
        is_phi3 = (
            meta.header.values["general.architecture"] == "phi3" and meta.get("model") == "llama"
        )
        steps = self._byte_level() if meta.get("model") == "gpt2" else self._sentencepiece(is_phi3)
        frame = self._frame(*self._added_ends())
        meta.refuse_unread(f"{_HARMLESS}|suppress_tokens", _OFF)
        added = [
            {
                "id": index,
                "content": text,
                "single_word": False,
                "lstrip": False,
                # No key says so, but Phi-3's markers swallow the white space after them.
                "rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
                "normalized": False,
                "special": self._types[index] in _CONTROL,
            }
            for index, text in self._tokens.items()
            if self._is_added(index)
        ]
        return {"version": "1.0", "added_tokens": added, "post_processor": frame} | steps

    def _byte_level(self) -> Values:
        meta = self._meta
        if meta.get("pre", "default") == "default":
            meta.refuse("pre", "the file does not say how text is split. Use a newer conversion")
        rules = meta.choice("pre", PRE_TOKENIZERS)
        meta.require("add_space_prefix", False)
        return {
            "normalizer": {"type": "NFC"} if meta.flag("normalizer.nfc", rules.nfc) else None,
            "pre_tokenizer": rules.steps(),
            "model": self._bpe(self._listed_merges(), ignore_merges=rules.ignore_merges),
            "decoder": BYTE_LEVEL,
        }

    def _sentencepiece(self, is_phi3: bool) -> Values:
        meta = self._meta
        meta.require("normalizer.nfc", False)
        for byte in range(256):
            if f"<0x{byte:02X}>" not in self.ids and not (byte < 128 and chr(byte) in self.ids):
                meta.refuse("tokens", f"byte {byte} has no token, so text could be lost")
        is_gemma4 = meta.get("model") == "gemma4"
        spaces = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Values] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        meta.require("metaspace.prepend_scheme", "first", "always", "never")
        scheme, splitter = meta.get("metaspace.prepend_scheme"), None
        if meta.flag("add_space_prefix", not is_gemma4) and scheme != "never":
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            if is_phi3 and not scheme:  # before each stretch of text, even one that has a space
                spaces.insert(0, {"type": "Prepend", "prepend": _SPACE})
            else:
                splitter = {"type": "Metaspace", "replacement": _SPACE, "split": False}
                splitter["prepend_scheme"] = scheme or "first"
        merges = self._listed_merges() if is_gemma4 else self._scored_merges()
        return {
            "normalizer": {"type": "Sequence", "normalizers": spaces},
            "pre_tokenizer": splitter,
            "model": self._bpe(merges, byte_fallback=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _bpe(self, merges: list[tuple[str, str]], **settings: bool) -> Values:
        return {"type": "BPE", **settings, "vocab": self.ids, "merges": merges}

    def _listed_merges(self) -> list[tuple[str, str]]:
        merges = []
        for merge in self._meta.array("merges", str):
            left, _, right = merge.partition(" ")
            if not (left in self.ids and right in self.ids and left + right in self.ids):
                self._meta.refuse(
                    "merges", f"{merge!r:.80} is not of its tokens. Download it again"
                )
            merges.append((left, right))
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the pair whose token has the best score, wherever it is split."""
        scores = self._meta.array("scores", (int, float), len(self._types))
        ids = {text: i for text, i in self.ids.items() if self._types[i] == TokenType.NORMAL}
        merges = []
        for text in sorted(ids, key=lambda text: -scores[ids[text]]):
            splits = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
            own = [pair for pair in splits if pair[0] in self.ids and pair[1] in self.ids]
            merges += sorted(own, key=lambda pair: self.ids[pair[0]])
        return merges

    def _added_ends(self) -> tuple[bool, bool]:
        """Whether a prompt gets a BOS, and an EOS. Gemma 4's first files wrongly ask for no BOS."""
        meta = self._meta
        rules = PRE_TOKENIZERS.get(str(meta.get("pre")))
        usual = meta.get("model") != "gpt2" or bool(rules and rules.add_bos)
        add_bos = meta.flag("add_bos_token", usual) or meta.get("model") == "gemma4"
        return add_bos, meta.flag("add_eos_token", False)

    def _frame(self, add_bos: bool, add_eos: bool) -> Values:
        single: list[Any] = [{"Sequence": {"id": "A", "type_id": 0}}]
        special = {}
        for name, place in [("bos", 0)] * add_bos + [("eos", 2)] * add_eos:
            if (index := self._id(name)) is None:
                self._meta.refuse(f"{name}_token_id", "the file asks for that token in each prompt")
            single.insert(place, {"SpecialToken": {"id": name, "type_id": 0}})
            special[name] = {"id": name, "ids": [index], "tokens": [self._tokens[index]]}
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single,
            "special_tokens": special,
        }

    def _is_added(self, index: int) -> bool:
        return self._types[index] in (*_CONTROL, TokenType.USER_DEFINED)

    def _id(self, name: str) -> int | None:
        """Writers put -1, signed or not, for a token that the model lacks."""
        index = self._meta.get(f"{name}_token_id")
        if index in (None, -1, 2**32 - 1):
            return None
        if type(index) is not int or not 0 <= index < len(self._types):
            self._meta.refuse(f"{name}_token_id", "it must be a token's id")
        return index if index in self._tokens else None
