"""Images in chat, on tiny vision models."""

import base64
import contextlib
import http.server
import re
import threading
import time

import anthropic
import numpy as np
import pytest
from PIL import Image

import cases
import drawing
import tiny
from drawing import ask, encoded, sketch
from jaxinfer import RequestError, SamplingParams
from jaxinfer.frontend.multimodal import sources
from serving import SMALL, Server

GREEDY = SamplingParams(temperature=0, ignore_eos=True, max_tokens=60, logprobs=0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: drawing.write_model(tmp_path_factory.mktemp(name), name, recorded["shapes"])
        for name, recorded in cases.expected("vision").items()
    }


@pytest.fixture(scope="module")
def llm(folders):
    return tiny.start(folders["idefics3"], num_blocks=16, max_model_len=256)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llava", {}),
        ("idefics3", {}),
        pytest.param(
            "llava", {"tensor_parallel_size": 2, "attention_backend": "xla"}, marks=pytest.mark.slow
        ),
    ],
)
def test_tokens_and_logprobs_are_those_of_transformers(folders, name, options):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0)
    (result,) = tiny.start(folders[name], **options).chat(ask(*drawing.tiny_images()), params)
    expected = cases.expected("vision")[name]
    assert result.prompt_token_ids == expected["tokens"]
    np.testing.assert_allclose(cases.logprobs_of(result)[:-1], expected["logprobs"], atol=1e-3)


def test_the_cache_tells_images_apart_and_preemption_keeps_them(llm):
    chats = [ask(sketch(90, 31, seed)) for seed in range(4)]
    alone = [llm.chat(chat, GREEDY)[0] for chat in chats]
    assert [result.num_cached_tokens for result in alone] == [0] * 4
    assert len({result.outputs[0].cumulative_logprob for result in alone}) == 4
    again = llm.chat(chats[-1], GREEDY)[0]
    assert (again.num_cached_tokens > 48, again.outputs) == (True, alone[-1].outputs)
    assert [result.outputs for result in llm.chat(chats, GREEDY)] == [
        result.outputs for result in alone
    ]
    assert tiny.stats(llm).preemptions


def test_overflow_is_refused_from_the_headers_with_what_would_fit(llm):
    headers = [encoded(sketch(600, 600))[:100]] * 3  # which cannot be decoded
    with pytest.raises(RequestError, match=r"prompt is too long.*length is 256") as error:
        llm.chat(ask(*headers))
    total, text, image, low = map(
        int,
        re.search(
            r"has (\d+).*\((\d+) text.* (\d+) image.*, (\d+) in all", str(error.value)
        ).groups(),
    )
    assert (text + image, error.value.code) == (total, "context_length_exceeded")
    assert len(llm.chat(ask(*[sketch(600, 600)] * 3, detail="low"))[0].prompt_token_ids) == low


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"<svg/>", "none of PNG"),
        (encoded(sketch(64, 64))[:-60], "cut off"),
        (encoded(Image.new("1", (9000, 9000))), "9000 x 9000 pixels"),
        (encoded(Image.new("1", (20000, 9000))), "64,000,000 pixels"),
        (bytes(sources.MAX_BYTES + 1), "20 MiB"),
        ("data:image/png;base64,@@", "base64"),
        (__file__, "Files are not read"),
        (f"file://{__file__}", "Files are not read"),
        ("http://127.0.0.1:1/a.png", "--allowed-media-domains"),
    ],
    ids=lambda value: f"{value!r:.20}",
)
def test_a_bad_image_is_refused(llm, source, words):
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[0\].*{words}"):
        llm.chat(ask(source))


def test_a_typed_image_token_is_text(llm):
    plain, typed = (llm.chat(ask(sketch(9, 9), text=text))[0] for text in ("a", "<image>"))
    assert plain.prompt_token_ids.count(300) == typed.prompt_token_ids.count(300)


@pytest.fixture(scope="module")
def host():
    """Serves an image on loopback, well or badly. `seen` has the Host of each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.seen.append(self.headers["Host"])
            moves = {
                "/moved": "/good",
                "/loop": "/loop",
                "/away": f"http://localhost:{site.server_port}/good",
            }
            self.send_response(
                302 if self.path in moves else 404 if self.path == "/absent" else 200
            )
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            pieces = {
                "/good": [encoded(sketch(9, 9))],
                "/huge": [bytes(1 << 20)] * 30,
                "/drip": [b"x"] * 500,
            }
            with contextlib.suppress(OSError):
                for piece in pieces.get(self.path, ()):
                    self.wfile.write(piece)
                    time.sleep(0.01)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.seen, site.url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/away", "localhost, which"),
        ("/loop", "redirects"),
        ("/huge", "20 MiB"),
        ("/drip", "within"),
        ("/absent", "404"),
    ],
)
def test_a_fetch_has_limits(host, monkeypatch, path, words):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 1 if path == "/drip" else 30)
    with pytest.raises(sources.ImageError, match=words):
        sources.read_url(host.url + path, ["127.0.0.1"])
    assert not any("localhost" in name for name in host.seen)


def test_every_dialect_takes_images_and_nothing_compiles(folders, llm, host):
    image = sketch(9, 9)
    params = SamplingParams(temperature=0, max_tokens=5)
    (expected,) = llm.chat(
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}, "Hm"]}], params
    )
    flags = *SMALL, "--allowed-media-domains", "127.0.0.1"
    with Server(folders["idefics3"], *flags, JAX_LOG_COMPILES="1") as server:
        common = {"model": server.model, "extra_body": {"temperature": 0}}
        chat = server.client.chat.completions.create(
            messages=ask(f"{host.url}/moved", text="Hm"), max_tokens=5, **common
        )
        parts = [
            {"type": "input_image", "image_url": drawing.data_url(image)},
            {"type": "input_text", "text": "Hm"},
        ]
        response = server.client.responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=5, **common
        )
        source = {
            "type": "base64",
            "media_type": "image/png",
            "data": base64.b64encode(encoded(image)).decode(),
        }
        parts = [{"type": "image", "source": source}, {"type": "text", "text": "Hm"}]
        message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
            messages=[{"role": "user", "content": parts}], max_tokens=5, **common
        )
        assert not re.search("tracing|Compiling", server.log.partition("Ready:")[2])
    assert {chat.choices[0].message.content, response.output_text, message.content[0].text} == {
        expected.outputs[0].text
    }
    message_input = message.usage.cache_read_input_tokens + message.usage.input_tokens
    assert {chat.usage.prompt_tokens, response.usage.input_tokens, message_input} == {
        len(expected.prompt_token_ids)
    }
