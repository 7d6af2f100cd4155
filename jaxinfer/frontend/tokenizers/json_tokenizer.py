"""tokenizer.json, or vocab.json and merges.txt, through the `tokenizers` library."""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from jaxinfer.errors import RequestError
from jaxinfer.frontend.tokenizers.backend import (
    from_tokenizer_json,
    from_vocab_and_merges,
    named_tokens,
)
from jaxinfer.frontend.tokenizers.base import PairFrame, Tokenizer
from jaxinfer.frontend.tokenizers.settings import TokenizerSettings
from jaxinfer.platform.private import tokenizer_decoder_config
from jaxinfer_convert.errors import CheckpointError

logger = logging.getLogger(__name__)


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, settings: TokenizerSettings) -> None:
        """`path` is a tokenizer.json, or a vocab.json with its merges.txt beside it."""
        super().__init__()
        self.class_name = settings.class_name
        load = from_vocab_and_merges if path.name == "vocab.json" else from_tokenizer_json
        self._backend = backend = load(path, settings)
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        vocabulary = backend.get_vocab()
        self.named_tokens = named_tokens(backend, settings)
        self.control_ids = {
            token.content: index
            for index, token in backend.get_added_tokens_decoder().items()
            if token.special
        }
        steps = (
            list(_flattened(tokenizer_decoder_config(backend.decoder))) if backend.decoder else []
        )
        self.strips_first_space = not steps or any(map(_strips_first_space, steps))
        decode = _PieceDecoder(steps, path)
        self.token_bytes = [b""] * (max(vocabulary.values()) + 1)
        for piece, index in vocabulary.items():
            literal = piece in self.control_ids or (piece in added and decode.byte_level)
            self.token_bytes[index] = piece.encode() if literal else decode(piece)
        for key, tokens in zip(("add_bos_token", "add_eos_token"), self.frame, strict=True):
            if settings.config.get(key) not in (None, bool(tokens)):
                logger.warning(
                    "tokenizer_config.json's %s disagrees with %s, which is followed, as in "
                    "transformers",
                    key,
                    path.name,
                )

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        encoding = self._backend.encode("a")
        own = [place for place, source in enumerate(encoding.sequence_ids) if source is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    @cached_property
    def pair_frame(self) -> PairFrame:
        encoding = self._backend.encode("a", "b")
        ids, types = encoding.ids, encoding.type_ids
        first, second = (
            [place for place, source in enumerate(encoding.sequence_ids) if source == text]
            for text in (0, 1)
        )
        between = ids[first[-1] + 1 : second[0]]
        second_type = types.index(1) - first[-1] - 1 if 1 in types else None
        return PairFrame(ids[: first[0]], between, ids[second[-1] + 1 :], second_type)

    def _encode(self, text: str) -> list[int]:
        if self._nonce not in text:
            return _ids(self._backend, text)
        backend, marked = self._marker_backend
        text = self.unescape(self.control_phrases.sub(self._marker, text))
        return [
            part
            for token in _ids(backend, text)
            for part in ([marked[token]] if token in marked else self._spelled_out(token))
        ]

    def _spelled_out(self, token: int) -> list[int]:
        """A control token that BPE merges built out of plain text, as single-byte tokens."""
        if token not in self.special_ids:
            return [token]
        spelling = [self._byte_tokens.get(byte) for byte in self.token_bytes[token]]
        if None in spelling:
            raise RequestError("A message holds text that this model's tokenizer cannot spell.")
        return [part for part in spelling if part is not None]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {data[0]: token for token, data in enumerate(self.token_bytes) if len(data) == 1}

    def _marker(self, control: str) -> str:
        return f"<{self._nonce}:{self.control_ids[control]}>"

    @cached_property
    def _marker_backend(self) -> tuple[Any, dict[int, int]]:
        """A copy that reads control tokens as text, and secret markers as control tokens.

        One pass over the whole prompt keeps the rules for the spaces around control tokens. The
        copy shares the vocabulary, and its added tokens come with a map to the real ids.
        """
        twin: Any = tokenizers.Tokenizer(self._backend.model)
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        tokens = self._backend.get_added_tokens_decoder()
        for index, token in tokens.items():
            if token.special:
                tokens[index] = tokenizers.AddedToken(
                    self._marker(token.content),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                )
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(token.content): index for index, token in tokens.items()}


def _ids(backend: Any, text: str) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL and tracks no offsets.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _flattened(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _flattened(step)
    else:
        yield decoder


def _strips_first_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    if step["type"] == "WordPiece":
        return True
    return bool(step["type"] == "Strip" and step["content"] == " " and step["start"])


class _PieceDecoder:
    """The file's decoder for one piece. It returns bytes, which may be part of a character."""

    def __init__(self, steps: list[dict[str, Any]], path: Path) -> None:
        kinds = [step["type"] for step in steps]
        self.byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        self._prefix = "" if steps else " "  # with no decoder, tokens are words
        self._replacements = []
        self._word_pieces: Any = None
        for step in steps:
            if step["type"] == "Metaspace":
                self._replacements.append((step["replacement"], " "))
            elif step["type"] == "Replace" and "String" in step["pattern"]:
                self._replacements.append((step["pattern"]["String"], step["content"]))
            elif step["type"] == "WordPiece":
                self._word_pieces = tokenizers.decoders.WordPiece(step["prefix"], step["cleanup"])
            elif step["type"] not in ("ByteLevel", "ByteFallback", "Fuse", "Strip"):
                raise CheckpointError(
                    f"{path} has the decoder {step['type']}, whose text cannot be streamed. "
                    "Use a byte-level, SentencePiece or WordPiece tokenizer."
                )

    def __call__(self, piece: str) -> bytes:
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if self._word_pieces:  # as it reads after another piece
            piece = self._word_pieces.decode(["", piece])
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if self.byte_level and _BYTE_ALPHABET.issuperset(piece):
            return piece.translate(_BYTE_OF).encode("latin-1")
        return (self._prefix + piece).encode()


# Byte-level BPE writes a visible Latin-1 byte as itself, and the others in order from U+0100.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {byte: byte for byte in _VISIBLE} | dict(
    enumerate(sorted(set(range(256)) - set(_VISIBLE)), 0x100)
)
_BYTE_ALPHABET = frozenset(map(chr, _BYTE_OF))
