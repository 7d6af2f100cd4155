"""What the benchmark asks: random words, or the prompts of a file.

Each prompt starts with words that no seed decides, so that it finds nothing in a prefix cache that
an earlier run has filled.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jaxinfer.errors import StartupError

MAX_FILE_BYTES = 256 << 20
MAX_TOKENS = 1 << 24  # of one prompt or reply
FRESH_WORDS = 8
# So common that nearly every tokenizer has one token for each, with its leading space.
_WORDS = """
    about after air all also and any are art back bad base be because bed before best big black blue
    body book box but by call can car care case change child city class close cold come could cut
    dark day deep do door down each early end even eye face fact fall far fast few field find fire
    first food for form free from full game get give go good great green group half hand hard have
    head help here high hold home hot house how if in into it just keep kind know land large last
    late learn left life light like line little live long look love low make man many may mind more
    most move much music must name near need never new next night not now number of off old on one
    only open or other our out over own page paper part people place plan play point power put read
    real red right river road room run same say school sea see set short show side small so some
    sound star start state still stop story such sun table take tell than that the then there they
    thing think this time to top town tree true try turn two under up use very walk wall want war
    water way we well what when where white who why will wind with word work world write year you
"""
WORDS = _WORDS.split()


class Prompt(msgspec.Struct, frozen=True):
    """A line of a file. It has either `prompt` or `messages`."""

    prompt: str = ""
    messages: list[dict[str, Any]] = []
    output_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] | None = None

    def after(self, words: str) -> "Prompt":
        if not self.messages:
            return msgspec.structs.replace(self, prompt=f"{words}\n{self.prompt}")
        first, *rest = self.messages
        if isinstance(content := first.get("content") or "", list):
            first = first | {"content": [{"type": "text", "text": words}, *content]}
        else:
            first = first | {"content": f"{words}\n{content}"}
        return msgspec.structs.replace(self, messages=[first, *rest])


def random_prompts(length: int, seed: int) -> Iterator[Prompt]:
    draw, fresh = random.Random(seed), min(length, FRESH_WORDS)
    while True:
        yield Prompt(" ".join(_fresh_words(fresh) + draw.choices(WORDS, k=length - fresh)))


def repeated(prompts: list[Prompt]) -> Iterator[Prompt]:
    """One pass has the same fresh words throughout, so its prompts share what they always did."""
    while True:
        words = " ".join(_fresh_words(FRESH_WORDS))
        yield from (prompt.after(words) for prompt in prompts)


def _fresh_words(count: int) -> list[str]:
    return random.SystemRandom().choices(WORDS, k=count)


def read_prompts(path: Path) -> list[Prompt]:
    """A .txt file has a prompt on each line, and any other a JSON object."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --dataset-path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise StartupError(f"{path} has over {MAX_FILE_BYTES >> 20} MiB. Give a part of it.")
    prompts = []
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        try:
            if (text := line.decode()).strip():
                prompts.append(Prompt(text) if path.suffix.lower() == ".txt" else _parse(text))
        except UnicodeDecodeError:
            raise StartupError(f"Line {number} of {path} is not UTF-8. Save it as that.") from None
        except (ValueError, RecursionError) as error:
            raise StartupError(
                f"Line {number} of {path} is no prompt: {error}. Write each line as "
                '{"prompt": "..."} or {"messages": [...]}, or give plain lines in a .txt file.'
            ) from None
    if not prompts:
        raise StartupError(f"{path} holds no prompt. Write one on each line.")
    return prompts


def _parse(line: str) -> Prompt:
    parsed = msgspec.json.decode(line, type=Prompt, strict=False)
    if bool(parsed.prompt) == bool(parsed.messages):
        raise ValueError("it must have one of prompt and messages")
    return parsed
