"""tokenizer.model, through the `sentencepiece` library, with transformers' BOS and EOS."""

from pathlib import Path

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from jaxinfer.frontend.tokenizers.base import SPACE_MARK, Tokenizer
from jaxinfer.frontend.tokenizers.phrases import Phrases
from jaxinfer.frontend.tokenizers.settings import GENERIC_CLASS, TokenizerSettings
from jaxinfer_convert.errors import CheckpointError


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, settings: TokenizerSettings) -> None:
        super().__init__()
        self.class_name = settings.class_name
        config, added = settings.config, settings.added
        proto = sentencepiece_model_pb2.ModelProto()
        try:
            proto.ParseFromString(path.read_bytes())
            prefixed = config.get("add_prefix_space")
            self.strips_first_space = (
                proto.normalizer_spec.add_dummy_prefix if prefixed is None else prefixed
            )
            # Text is encoded in stretches between added tokens, so we add the first space.
            proto.normalizer_spec.add_dummy_prefix = False
            proto.normalizer_spec.remove_extra_whitespaces = False
            model = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        except (DecodeError, RuntimeError):
            raise CheckpointError(
                f"{path} is not a SentencePiece model. Download it again, or add tokenizer.json."
            ) from None
        self._config = config
        # Without a class of its own, transformers keeps SentencePiece's rules for the first space.
        self._is_generic = settings.class_name == GENERIC_CLASS
        self._is_legacy = bool(config.get("legacy", self._is_generic))
        pieces = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        self._added = {token["content"]: token | {"id": i} for i, token in added.items()}
        own = {
            "bos_token": model.bos_id(),
            "eos_token": model.eos_id(),
            "unk_token": model.unk_id(),
        }
        self.named_tokens = {
            name: model.id_to_piece(index) for name, index in own.items() if index >= 0
        }
        self.named_tokens |= {n: text for n, text in settings.defaults.items() if text in pieces}
        self.named_tokens |= settings.named_tokens
        controls = [piece for piece, index in pieces.items() if model.is_control(index)]
        size = max(len(pieces), max(added, default=0) + 1)
        implied = ({"content": text} for text in (*controls, *self.named_tokens.values()))
        for token in (*settings.special, *implied):
            content = token["content"]
            if content in self._added:
                self._added[content]["special"] = True
            elif content not in pieces:
                self._added[content] = token | {"id": size, "special": True}
                size += 1
            elif pieces[content] not in added:
                self._added[content] = token | {"id": pieces[content], "special": True}
        self.control_ids = {c: t["id"] for c, t in self._added.items() if t.get("special")}
        self._added_phrases = Phrases(self._added)
        for index in self.control_ids.values():  # plain text must never encode to one
            if index < len(pieces) and not model.is_unknown(index):
                proto.pieces[index].type = proto.SentencePiece.CONTROL
        self._model = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.token_bytes = [
            bytes.fromhex(piece[3:5])
            if model.is_byte(index)
            else piece.replace(SPACE_MARK, " ").encode()
            for piece, index in pieces.items()
        ] + [b""] * (size - len(pieces))
        for content, token in self._added.items():
            self.token_bytes[token["id"]] = content.encode()

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        def framing(name: str, default: bool) -> list[int]:
            token = self.control_ids.get(self.named_tokens.get(name, ""))
            return [token] if token is not None and self._config.get(f"add_{name}", default) else []

        return framing("bos_token", True), framing("eos_token", False)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start, strip_left = 0, False
        for match in [*self._added_phrases.finditer(text), None]:
            token = self._added[match[0]] if match else {}
            stretch = text[start : match.start() if match else None]
            stretch = stretch.lstrip() if strip_left else stretch
            ids += self._encode_stretch(stretch.rstrip() if token.get("lstrip") else stretch, start)
            if match:
                ids.append(token["id"])
                start, strip_left = match.end(), bool(token.get("rstrip"))
        return ids

    def _encode_stretch(self, text: str, start: int) -> list[int]:
        prefixed = self.strips_first_space and (start == 0 or self._is_legacy)
        doubles = self._is_generic and self._is_legacy
        if prefixed and text and (doubles or not text.startswith((" ", SPACE_MARK))):
            text = " " + text
        return self._model.encode(self.unescape(text))
