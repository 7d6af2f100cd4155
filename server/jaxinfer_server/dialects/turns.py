"""A dialect's history, built up as the turns and parts of OpenAI's chat."""

import base64
import json
import urllib.parse
from typing import Any

from jaxinfer.errors import RequestError

NO_FILES = "is a file id, and this server stores no files. Send the content itself"
ONLY_TEXT = "is not a text file, and only text and images are read. Send its text, or page images"
_PACKED = "jaxinfer:"


class Turns(list[dict[str, Any]]):
    """The reasoning, the text and the calls of one reply are separate blocks, but one turn."""

    has_reply = False

    def say(self, role: str | None, parts: list[Any]) -> None:
        if role == "assistant":
            self._reply()["content"] += parts
        else:
            self.append({"role": role, "content": parts})

    def announce(self, text: str) -> None:
        """A change of tools. Before the first reply, the prompt's own list shows it."""
        if text and self.has_reply:
            self.say("system", [text])

    def think(self, text: str) -> None:
        if text:
            self._reply().setdefault("reasoning", []).append(text)

    def call(self, identifier: str | None, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": identifier, "type": "function", "function": function}
        self._reply().setdefault("tool_calls", []).append(call)

    def result(self, identifier: str | None, parts: list[Any]) -> None:
        self.append({"role": "tool", "tool_call_id": identifier, "content": parts})

    def messages(self) -> list[dict[str, Any]]:
        return [
            turn | {"reasoning": "\n".join(turn["reasoning"])} if "reasoning" in turn else turn
            for turn in self
        ]

    def _reply(self) -> dict[str, Any]:
        if not self or self[-1]["role"] != "assistant":
            self.append({"role": "assistant", "content": []})
        self.has_reply = True
        return self[-1]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def tagged(tag: str, about: dict[str, str | None], parts: list[Any]) -> list[Any]:
    """Parts between a pair of tags, so that the model can tell a document from the question."""
    attributes = "".join(
        f" {name}={json.dumps(value, ensure_ascii=False)}" for name, value in about.items() if value
    )
    return [f"<{tag}{attributes}>", *parts, f"</{tag}>"]


def packed(reasoning: str) -> str:
    """Reasoning as an opaque field that clients send back. It is not encrypted."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(field: str | None) -> str:
    """Another server's field is encrypted, and gives no text."""
    if not (field and field.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(field.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise RequestError("Earlier reasoning is damaged. Send it back as it came.") from None


def openai_parts(content: Any, place: str) -> list[Any]:
    """The content of a message in chat or Responses, with its files read."""
    if not isinstance(content, list):
        return [] if content is None else [content]
    parts = []
    for index, part in enumerate(content):
        where = f"{place}[{index}]"
        match part:
            case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
                parts += _file(file, where)
            case {"type": "input_image" | "computer_screenshot", "file_id": str()} if not part.get(
                "image_url"
            ):
                raise refusal(where, NO_FILES)
            case {"type": "computer_screenshot"}:
                parts.append(part | {"type": "input_image"})
            case {"type": "input_audio" | "input_video_reference"}:
                problem = "is audio or video, and only text and images are read. Send a transcript"
                raise refusal(where, problem)
            case _:
                parts.append(part)
    return parts


def _file(file: dict[str, Any], place: str) -> list[Any]:
    data = file.get("file_data")
    if not isinstance(data, str):
        is_url = file.get("file_url")
        raise refusal(
            place, "is a URL, which is not fetched. Send its text" if is_url else NO_FILES
        )
    if data.startswith("data:image/"):
        return [{"type": "image_url", "image_url": data}]
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        if header.endswith(";base64"):
            content = base64.b64decode("".join(payload.split()), validate=True)
        else:
            content = urllib.parse.unquote_to_bytes(payload)
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise refusal(place, f"{ONLY_TEXT}. Text must be UTF-8 or UTF-16") from None
    except ValueError:
        raise refusal(place, "has file_data that is not base64. Encode it again") from None
    if text.startswith("%PDF-") or "\0" in text:
        raise refusal(place, ONLY_TEXT)
    return tagged("document", {"title": file.get("filename")}, [text])


def refusal(place: str, problem: str) -> RequestError:
    """`place` is a path such as `messages[2].content[0]`."""
    return RequestError(f"{place} {problem}.", place.partition("[")[0])
