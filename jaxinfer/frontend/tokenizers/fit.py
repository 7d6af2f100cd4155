"""Whether a tokenizer from elsewhere can serve a model."""

import logging
import operator
from collections.abc import Iterable

from jaxinfer.errors import StartupError
from jaxinfer.frontend.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

# Models of one family may differ in their added tokens. Others share few ids, if any.
_LEAST_SHARE = 0.9


def check_draft(own: Tokenizer, draft: Tokenizer) -> None:
    """A token that differs only costs a rejected draft."""
    if (same := _shared(own, draft)) < _LEAST_SHARE * len(own.token_bytes):
        raise StartupError(
            f"The draft model shares only {same} of the model's {len(own.token_bytes)} tokens. "
            "Use a draft with the same tokenizer, or the method `ngram`."
        )


def check_replacement(own: Tokenizer, new: Tokenizer, rows: int, templates: Iterable[str]) -> None:
    """`rows` are those of the embedding. `own` is `new` if the model came with no tokenizer."""
    cure = "Give the tokenizer that the model was trained with."
    size, same = len(new.token_bytes), _shared(own, new)
    if same < _LEAST_SHARE * len(own.token_bytes):
        raise StartupError(
            f"--tokenizer shares only {same} of the model's {len(own.token_bytes)} tokens. {cure} "
            "If the model's own files are the wrong ones, delete them."
        )
    # Gemma 3's text models lack the image token of their tokenizer, and never meet it.
    ends = (new.named_tokens.get(name, "") for name in ("bos_token", "eos_token"))
    needed = "".join((*templates, *ends))
    spare = {token for text, token in new.control_ids.items() if text not in needed}
    if 2 * size < rows or not spare.issuperset(range(rows, size)):
        raise StartupError(f"--tokenizer has {size} tokens, and the model has {rows}. {cure}")
    if changed := min(size, len(own.token_bytes)) - same:
        logger.warning("--tokenizer gives %d of the model's ids another text", changed)


def _shared(one: Tokenizer, other: Tokenizer) -> int:
    return sum(map(operator.eq, one.token_bytes, other.token_bytes))
