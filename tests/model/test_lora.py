"""Adapters in one batch, against peft and against the same adapters merged."""

import asyncio
import logging
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import cases
import families
import gguf_files
import tiny
from adapters import matrices, write_random
from converting import write_adapter
from jaxinfer import AsyncLLM, LoRARequest, RequestError, SamplingParams
from jaxinfer_convert import source
from jaxinfer_convert.locate import open_model
from jaxinfer_convert.lora import adaptable_paths
from jaxinfer_convert.update import WeightNames
from scoring import SHARDED_XLA, scores

SCORED = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, logprobs=0)
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 9}
PEFT = [
    {"r": 9, "target_modules": "all-linear"},
    {"r": 4, "lora_alpha": 5, "use_rslora": True},
    {"r": 2, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"1\.self_attn.q_proj": 3}},
]


def scored(llm, adapters, prompt=cases.TINY_PROMPT):
    results = llm.generate([prompt] * len(adapters), SCORED, lora_request=adapters)
    return np.array([cases.logprobs_of(result)[:-1] for result in results])


@pytest.fixture(scope="module")
def three(tiny_folder, tmp_path_factory):
    kinds = [{"r": 9}, {"r": 1, "targets": ".*(k|down)_proj"}, {"use_rslora": True}]
    return [
        LoRARequest(
            f"a{i}", i + 1, write_random(tmp_path_factory.mktemp("a"), tiny_folder, i, **kind)
        )
        for i, kind in enumerate(kinds)
    ]


@pytest.fixture(scope="module")
def merged(tiny_folder, three, tmp_path_factory):
    folders = [shutil.copytree(a.lora_path, tmp_path_factory.mktemp("m") / "m") for a in three]
    for folder in folders:
        shutil.copytree(tiny_folder, folder, dirs_exist_ok=True)
    return np.array([scores(folder) for folder in [tiny_folder, *folders]])


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return tiny.start(tiny_folder, first_bucket=True, enable_sleep_mode=True, **LORA)


def test_more_adapters_than_slots_each_score_as_merged(llm, three, merged, caplog):
    assert np.abs(merged[1:] - merged[0]).mean(1).min() > 0.15
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        together = scored(llm, [None, *three] * 2)
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(together, np.tile(merged, (2, 1)), atol=1e-4)
    llm.sleep()
    llm.wake_up()
    assert (scored(llm, three[2:]) == together[3]).all()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (SHARDED_XLA, 1e-5),
        pytest.param({"tensor_parallel_size": 4}, 1e-5, marks=pytest.mark.slow),
        pytest.param(SHARDED_XLA | {"batch_invariant": True}, 1e-5, marks=pytest.mark.slow),
        pytest.param({"data_parallel_size": 2}, 1e-5, marks=pytest.mark.slow),
        ({"quantization": "int8", "dtype": "bfloat16"}, 0.1),
        pytest.param(
            {"attention_backend": "xla", "dtype": "bfloat16"}, 0.04, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_sharded_and_quantized(tiny_folder, three, merged, options, tolerance):
    together = scored(tiny.start(tiny_folder, **LORA, **options), [None, *three])
    base, *adapted = np.abs(together - merged).mean(1)  # the rounding depends on the CPU
    assert base < tolerance
    assert max(adapted) < max(1.4 * base, 1e-5)  # which is less than any adapter changes


def test_adapters_share_no_pages(llm, three, tiny_folder, tmp_path):
    def cached(adapter):
        return llm.generate(tiny.prompt(40, 9), lora_request=adapter)[0].num_cached_tokens

    twin = LoRARequest("twin", 9, shutil.copytree(three[0].lora_path, tmp_path / "twin"))
    assert [cached(adapter) for adapter in (None, three[0], twin, twin)] == [0, 0, 0, 32]
    write_random(twin.lora_path, tiny_folder, seed=5)
    assert cached(twin) == 32  # it is read only once
    assert cached(LoRARequest("twin", 9, twin.lora_path, load_inplace=True)) == 0


def test_the_host_keeps_a_limited_number(tiny_folder, three, merged):
    async def run():
        with tiny.start(tiny_folder, kind=AsyncLLM, max_cpu_loras=1, **LORA) as engine:
            assert [await engine.add_lora(three[0]) for _ in "12"] == [True, False]
            await engine.pin_lora(1)
            await engine.add_lora(three[1])
            stream = engine.generate(cases.TINY_PROMPT, SCORED, "a", lora_request=three[2])
            np.testing.assert_allclose(
                cases.logprobs_of(await anext(stream))[:-1], merged[3], atol=1e-4
            )
            assert await engine.list_loras() == {1, 3}
            assert [await engine.remove_lora(1) for _ in "12"] == [True, False]

    asyncio.run(run())


def test_an_adapter_s_own_template_is_not_passed_over_in_silence(llm, three, tmp_path, caplog):
    folder = shutil.copytree(three[0].lora_path, tmp_path / "a")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    llm.add_lora(LoRARequest("own", 8, folder))
    assert "own has a chat template of its own" in caplog.text


def test_a_number_means_one_adapter(llm, tiny_llm, three):
    llm.add_lora(three[0])
    with pytest.raises(RequestError, match="lora_int_id 1 is a0"):
        scored(llm, [LoRARequest("a0", 1, three[1].lora_path)])
    with pytest.raises(RequestError, match="--enable-lora"):
        scored(tiny_llm, three)


@pytest.mark.parametrize(
    ("settings", "more", "words"),
    [
        ({"r": 10}, {}, "rank 10 .* --max-lora-rank is 9"),
        ({"size": np.inf}, {}, "not finite"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"target_parameters": ["mlp.experts"]}, {}, "target_parameters"),
        ({"targets": "lm_head"}, {}, "adapts lm_head"),
        ({"modules_to_save": ["norm"]}, {"model.norm.weight": np.ones(64)}, "modules_to_save"),
        ({}, {"model.embed_tokens.weight": np.ones((324, 64))}, "embed_tokens"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "belong together"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(llm, tiny_folder, tmp_path, settings, more, words):
    write_random(tmp_path, tiny_folder, **settings)
    if more:
        saved = load_file(tmp_path / source.ADAPTER_WEIGHTS).items()
        tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in saved}
        write_adapter(tmp_path, tensors | more, **settings)
    with pytest.raises(RequestError, match=words):
        llm.add_lora(LoRARequest("bad", 77, tmp_path))
    assert 77 not in llm.list_loras()


@pytest.mark.oracle
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_adapters_and_the_base_match_peft(request, tmp_path, real):
    import peft
    import torch

    import reference

    folder = request.getfixturevalue("smollm_folder" if real else "tiny_folder")
    models, prompt = [reference.load(folder)], cases.TINY_PROMPT
    torch.manual_seed(0)
    for index, settings in enumerate(PEFT):
        models.append(peft.get_peft_model(reference.load(folder), peft.LoraConfig(**settings)))
        for name, parameter in models[-1].named_parameters():
            if "lora_B" in name:
                parameter.data = 0.05 * torch.randn_like(parameter)
        models[-1].eval().save_pretrained(tmp_path / str(index))
    expected = [reference.logprobs(m, prompt)[range(len(prompt) - 1), prompt[1:]] for m in models]
    options = {"dtype": "float32", "max_model_len": 256, "max_num_batched_tokens": 256}
    llm = tiny.start(folder, **LORA | options | {"max_loras": 3})
    adapters = [LoRARequest(str(i), i + 1, tmp_path / str(i)) for i in range(3)]
    np.testing.assert_allclose(scored(llm, [None, *adapters]), np.array(expected), atol=1e-3)


def adaptable_shapes(base):
    checkpoint = open_model(str(base))
    names, adaptable = (
        WeightNames(checkpoint.spec, checkpoint.assets),
        adaptable_paths(checkpoint.spec),
    )
    shapes = {}
    for module, shape in matrices(base).items():
        usual = names.family.name_of(f"{module}.weight")
        if {path for path, *_ in names.origins.get(usual, [("",)])} <= adaptable:
            shapes[module] = shape[::-1] if names.family.is_inputs_first(usual) else shape
    return shapes


@pytest.mark.slow
@pytest.mark.parametrize("name", [*cases.FAMILIES, *families.TINY])
def test_every_projection_of_every_family(tmp_path, name):
    base = (families if name in families.TINY else cases).write_case(tmp_path / "base", name)
    folder = shutil.copytree(base, tmp_path / "tuned")
    write_random(folder, adaptable_shapes(base), 0, ".*", 0.03)
    llm = tiny.start(base, tensor_parallel_size=2, max_model_len=128, **LORA)
    plain, tuned = scored(llm, [None, LoRARequest("a", 1, folder)])
    assert np.abs(plain - tuned).max() > 0.01
    np.testing.assert_allclose(tuned, scores(folder, max_model_len=128), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "gpt2", "phi3", "gemma3", "qwen3_5", "nemotron_h"])
def test_a_gguf_base_takes_the_adapters_of_its_source(tmp_path, case):
    """llama.cpp renames, splits and permutes what PEFT was trained on."""
    base = gguf_files.source_of(tmp_path / "base", case)
    adapter = LoRARequest("a", 1, write_random(tmp_path / "a", adaptable_shapes(base), 0, ".*"))
    file = gguf_files.write_case(tmp_path / "gguf", case)
    packed = gguf_files.Contents.read(file).quantized()
    wide = packed.dequantized().write(tmp_path / "wide.gguf")
    for pair in (base, file), (wide, packed.write(tmp_path / "packed.gguf")):
        options = LORA | SHARDED_XLA | {"dtype": "float32", "max_model_len": 80}
        expected, ours = (scored(tiny.start(str(m), **options), [None, adapter]) for m in pair)
        assert np.abs(ours - expected).max() < np.abs(expected[1] - expected[0]).max() / 50
