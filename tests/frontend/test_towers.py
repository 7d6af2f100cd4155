"""Models whose towers are not run."""

import pytest

import families
from drawing import ask, sketch
from jaxinfer import RequestError
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import Chat, load_renderer
from published import spec_of


@pytest.mark.parametrize(
    ("name", "logged", "refusal"),
    [
        ("gemma4_e2b", ["vision and audio towers are"], "does not run this model's vision tower"),
        ("mistral3", ["vision tower is"], "does not run this model's vision tower"),
        ("granite", [], "Images need a vision model"),
    ],
)
def test_they_are_logged_and_an_image_is_refused(tmp_path, caplog, name, logged, refusal):
    folder, spec = families.write_case(tmp_path, name), spec_of(families.TINY[name].config)
    with caplog.at_level("INFO", "jaxinfer"):
        renderer = load_renderer(folder, spec.vision, load_tokenizer(folder), FrontendConfig())
    lines = [line for line in caplog.messages if "left out" in line]
    assert len(lines) == len(logged)
    assert all(words in line for words, line in zip(logged, lines, strict=True))
    with pytest.raises(RequestError, match=refusal):
        renderer.render(Chat(ask(sketch(8, 8))))
