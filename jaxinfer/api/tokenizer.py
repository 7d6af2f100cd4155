"""What `get_tokenizer` returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxinfer.config.arrays import plain
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer


class PublicTokenizer:
    """The engine's own tokenizer, under the names that transformers gives to its common parts."""

    def __init__(self, processor: InputProcessor) -> None:
        self._processor = processor
        self._tokenizer = tokenizer = processor.tokenizer
        self.bos_token, self.eos_token, self.pad_token = (
            tokenizer.named_tokens.get(f"{name}_token") for name in ("bos", "eos", "pad")
        )
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            tokenizer.encode(token)[-1] if token else None
            for token in (self.bos_token, self.eos_token, self.pad_token)
        )

    def __len__(self) -> int:
        return len(self._tokenizer.token_bytes)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = plain(token_ids)
        ids = [ids] if isinstance(ids, int) else list(map(plain, ids))
        self._processor.check_ids(ids, "token_ids")
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=skip_special_tokens)
        return "".join(map(detokenizer.add, ids)) + detokenizer.finish()

    def batch_decode(
        self, sequences: Iterable[Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in plain(sequences)]

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        """The ids are those that `LLM.chat` would run."""
        chat = Chat(
            conversation,
            tool_config=ToolConfig.of(tools or ()),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        rendered = self._processor.renderer.render(chat)
        if tokenize:
            return self._tokenizer.encode(rendered.text, rendered.add_special_tokens)
        return self._tokenizer.unescape(rendered.text)
