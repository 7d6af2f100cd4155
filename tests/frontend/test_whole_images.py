"""Images at their own size, with M-RoPE and deepstack, on tiny Qwen models."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cases
import drawing
import families
import tiny
from drawing import ask, encoded, noise
from jaxinfer import RequestError, SamplingParams
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.errors import StartupError
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import Chat, load_renderer
from jaxinfer_convert.locate import open_model, read_architecture
from serving import SMALL, Server

GREEDY = {
    "temperature": 0,
    "max_tokens": drawing.QWEN_REPLY,
    "ignore_eos": True,
    "logprobs": 0,
    "allowed_token_ids": list(range(tiny.VOCABULARY)),
}
POOL = {"max_model_len": 192, "block_size": 4, "num_blocks": 56}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
PUBLISHED_SIZE = {"shortest_edge": 65536, "longest_edge": 16777216}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(result, name):
    expected, ours = families.recorded(f"{name}_images"), cases.logprobs_of(result)
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected["tokens"]
    np.testing.assert_allclose(ours, expected["logprobs"][-len(ours) :], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_vl", {}),
        *(slow(name, {}) for name in drawing.QWEN_MODELS[1:]),
        *(slow(name, {"tensor_parallel_size": 2}) for name in drawing.QWEN_MODELS),
        slow("qwen3_vl", {"attention_backend": "xla", "max_num_batched_tokens": 200}),
    ],
)
def test_chunks_decodes_hits_and_preemption_match_transformers(tmp_path, name, options):
    llm = tiny.start(drawing.write_qwen(tmp_path, name), **POOL | options)
    images, params = drawing.whole_images(), SamplingParams(**GREEDY)
    chats = [ask(noise(30, 30)), ask(*images), ask(text="Hello")]
    check(llm.chat(chats, SamplingParams(**GREEDY, prompt_logprobs=0))[1], name)

    (hit,) = llm.chat(ask(*images), params)
    assert hit.num_cached_tokens > 128  # past the large images
    check(hit, name)

    # The chat is the newest sequence when the others' replies outgrow the pool.
    others = [ask(text=letter) for letter in "abcd"]
    longer = SamplingParams(max_tokens=100, ignore_eos=True)
    check(llm.chat([*others, ask(*images)], [longer] * len(others) + [params])[-1], name)
    stats = tiny.stats(llm)
    assert (stats.preemptions > 0, stats.used_blocks) == (True, 0)

    # The same bytes in another grid, and so the same tokens.
    wide = noise(64, 32)
    tall = Image.frombytes("RGB", (32, 64), wide.tobytes())
    first, second = (llm.chat(ask(image), params)[0] for image in (wide, tall))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert second.num_cached_tokens <= first.prompt_token_ids.index(300)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_drafts_are_verified_at_the_shifted_positions(tmp_path, method):
    folder = drawing.write_qwen(tmp_path, "qwen3_vl")
    config = NGRAM if method == "ngram" else {"model": str(folder), "num_speculative_tokens": 3}
    llm = tiny.start(folder, **POOL, speculative_config=config)
    check(llm.chat(ask(*drawing.whole_images()), SamplingParams(**GREEDY))[0], "qwen3_vl")
    assert tiny.stats(llm).draft_tokens


@pytest.mark.slow
def test_a_server_counts_first_and_compiles_nothing(tmp_path):
    folder = drawing.write_qwen(tmp_path, "qwen3_vl", size=PUBLISHED_SIZE | {"shortest_edge": 64})
    flags = *SMALL, "--mm-processor-kwargs", '{"max_pixels": 40000}'
    with Server(folder, *flags, JAX_LOG_COMPILES="1") as server:

        def reply(messages):
            create = server.client.chat.completions.create
            return create(model=server.model, messages=messages, max_tokens=2)

        sizes = [(8, 8), (40, 24), (16, 200), (96, 96)]
        counts = [reply(ask(noise(*size))).usage.prompt_tokens for size in sizes]
        assert [count - counts[0] for count in counts] == [0, 14, 49, 143]
        headers = [encoded(Image.new("1", (4000, 3000)))[:100]] * 2  # which cannot be decoded
        with pytest.raises(Exception, match=r"400.* 1176 image tokens"):
            reply(ask(*headers))
        video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,"}}
        with pytest.raises(Exception, match=r"400.*video_url"):
            reply([{"role": "user", "content": [video]}])
        assert not re.search("tracing|Compiling", server.log.partition("Ready:")[2])


@pytest.mark.slow
def test_a_tower_that_is_turned_off_takes_no_memory(tmp_path):
    llm = tiny.start(drawing.write_qwen(tmp_path, "qwen3_vl"), language_model_only=True)
    state = llm._client.call(lambda router: list(router.engines[0].executor.state))
    assert not {"vision", "images", "patches"} & set(state)
    (result,) = llm.generate(cases.TINY_PROMPT, SamplingParams(**GREEDY))
    expected = families.recorded("qwen3_vl")["tokens"]
    assert result.outputs[0].token_ids[: len(expected)] == expected


def test_weights_without_their_tower_convert_for_text(tmp_path):
    shapes = families.recorded("qwen3_5")["shapes"]
    shapes = {name: shape for name, shape in shapes.items() if ".visual." not in name}
    assert open_model(str(families.write_case(tmp_path, "qwen3_5", shapes))).spec.vision is None


def renderer(folder, patch_size=4, template=None, settings=None, **options):
    processor = {"patch_size": patch_size, **(settings or {})}
    drawing.write_qwen(folder, "qwen3_vl", template, **processor)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["patch_size"] = patch_size
    (folder / "config.json").write_text(json.dumps(config))
    vision, images = (
        read_architecture(str(folder), None, None).vision,
        EngineOptions(**options).images,
    )
    return load_renderer(folder, vision, load_tokenizer(folder), FrontendConfig(images=images))


def header(width, height):
    return f"P4 {width} {height} ".encode()


def tokens(renderer, *images, **settings):
    return renderer.render(Chat(ask(*images, **settings))).text.count("<|image_pad|>")


def test_a_photo_keeps_its_size_unless_the_user_asks(tmp_path):
    photo, published = header(4032, 3024), {"size": PUBLISHED_SIZE}
    plain = renderer(tmp_path, 16, settings=published)
    assert (tokens(plain, photo), tokens(plain, photo, detail="low")) == (126 * 94, 18 * 13)
    assert tokens(plain, header(8000, 8000)) == 16384
    for kwargs in ('{"max_pixels": 1048576}', {"size": {"longest_edge": 1048576}}):
        lowered = renderer(tmp_path, 16, settings=published, mm_processor_kwargs=kwargs)
        assert tokens(lowered, photo) == 36 * 27


@pytest.mark.parametrize(
    ("size", "count", "options", "words"),
    [
        ((1608, 8), 1, {}, "200 times"),
        ((1100, 1100), 1, {"settings": {"max_pixels": 10**7}}, "19,044 tokens.*limit is 16,384"),
        ((12, 16), 1, {"settings": {"do_resize": False}}, "multiple of 8"),
        ((8, 8), 3, {"limit_mm_per_prompt": '{"image": 2, "video": 0}'}, "at most 2 images"),
        ((8, 8), 1, {"limit_mm_per_prompt": {"image": {"count": 0}}}, "--limit-mm-per-prompt has"),
        ((8, 8), 1, {"language_model_only": True}, "--language-model-only has"),
    ],
)
def test_an_image_past_a_limit_is_refused_from_its_header(tmp_path, size, count, options, words):
    with pytest.raises(RequestError, match=words):
        tokens(renderer(tmp_path, **options), *[header(*size)] * count)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit_mm_per_prompt": '{"smell": 1}'}, "a count for each kind"),
        ({"limit_mm_per_prompt": "image:2"}, "JSON object"),
        ({"mm_processor_kwargs": '{"num_crops": 2}'}, "has num_crops"),
        ({"mm_processor_kwargs": {"max_pixels": 0}}, "above 0"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(options, words):
    with pytest.raises(StartupError, match=words):
        EngineOptions(**options)


@pytest.mark.oracle
@pytest.mark.parametrize("limits", [{}, {"max_pixels": 50176}, {"min_pixels": 200704}])
def test_counts_and_pixels_are_those_of_transformers(tmp_path, limits):
    import transformers

    settings = {"size": PUBLISHED_SIZE}
    ours = renderer(tmp_path, 16, settings=settings, mm_processor_kwargs=limits)
    theirs = transformers.Qwen2VLImageProcessorPil(
        **drawing.QWEN_PROCESSOR | {"patch_size": 16, "size": dict(PUBLISHED_SIZE)} | limits
    )
    draw = random.Random(0)
    sizes = [(round(2 ** draw.uniform(0, 13)), round(2 ** draw.uniform(0, 13))) for _ in range(200)]
    sizes += [(16 * n, 16 * m) for n in (15, 17, 19) for m in (17, 257)] + [(1, 200), (7999, 7999)]
    for width, height in (s for s in sizes if max(s) <= 200 * min(s)):
        expected = theirs.get_number_of_image_patches(height, width, {}) // 4
        assert tokens(ours, header(width, height)) == expected

    for image in (noise(*size) for size in [(640, 480), (33, 901), (5, 3), (320, 256)]):
        rendered = ours.render(Chat(ask(image)))
        (tile,) = ours.multimodal.tiles(rendered.images, ours.tokenizer.encode(rendered.text))
        gain, bias = tile.normalization
        grid = (tile.pixels * gain + bias).reshape(-1, 2, 16, tile.columns, 2, 16, 3)
        patches = grid.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 256)
        expected = theirs([image])["pixel_values"].reshape(-1, 3, 2, 256)[:, :, 0]
        np.testing.assert_allclose(patches, expected, atol=1e-5)


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think", "qwen3_6"])
def test_the_published_templates_give_the_prompts_of_transformers(tmp_path, name):
    import trl
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    image = ask(noise(16, 16))[0]["content"]
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": 2}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [*image, *image]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": image},
    ]
    ((expected,), _) = render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=True
    )
    rendered = renderer(tmp_path, template=source).render(Chat(messages))
    assert rendered.text == expected.replace("<|image_pad|>", "<|image_pad|>" * 4)


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize("name", drawing.QWEN_MODELS)
def test_the_recorded_outputs_are_those_of_transformers(name):
    import reference

    live, recorded = reference.whole_image_outputs(name), families.recorded(f"{name}_images")
    assert live["tokens"] == recorded["tokens"]
    # Through a tower, recurrent layers and experts, torch's results vary by 2.3e-4 between CPUs.
    atol = 5e-4 if name == "qwen3_5_moe" else 2e-4
    np.testing.assert_allclose(live["logprobs"], recorded["logprobs"], atol=atol)
