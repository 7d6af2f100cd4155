"""`--config FILE.yaml`."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from command_lines import options_of
from jaxinfer import StartupError
from jaxinfer.cli import config_file

FILE = """\
# As it is in a chart
model: from-file
max_model_len: 8k
tensor-parallel-size: 2
enable-prefix-caching: false
enable-lora: yes
trust-remote-code: "true"
lora-modules: [a=one, b=two]
served-model-name:
  - 1.10
  - é
api-key: 0123
revision:
allowed-origins: ["*"]
limit-mm-per-prompt:
  image: 2
compilation-config: {cudagraph_mode: PIECEWISE}
"""
LINE = """from-file --max-model-len 8000 -tp 2 --no-enable-prefix-caching --enable-lora
    --lora-modules a=one b=two --served-model-name 1.10 é --api-key 0123 --allowed-origins *
    --limit-mm-per-prompt '{"image": 2}'"""


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path}/config.yaml"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_means_what_its_flags_do(saved, encoding, newline):
    assert options_of(saved(FILE.replace("\n", newline), encoding)) == options_of(LINE)


@pytest.mark.parametrize("model", ["typed", "--model typed"])
def test_the_command_line_wins_wherever_it_stands(saved, model):
    flags = "--max-model-len auto --enable-prefix-caching -tp 1 --lora-modules c=three"
    for line in (f"{model} {flags} {saved(FILE)}", f"{saved(FILE)} {model} {flags}"):
        engine, server, _ = options_of(line)
        assert (server.source, server.api_keys) == ("typed", ["0123"])
        assert (engine.max_model_len, engine.enable_prefix_caching) == (None, True)
        assert (engine.tensor_parallel_size, list(engine.lora_modules)) == (1, ["c=three"])


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_sets_nothing(saved, text):
    assert options_of(f"m {saved(text)}") == options_of("m")


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{i}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- port", "not a mapping"),
        ("max-model-len: 1\nmax_model_len: 2", "has max_model_len twice"),
        ("port: 1\napi-key: sesame: x", "on line 2"),
        ("port: 1\n\tapi-key: sesame", "on line 2"),
        ("port: 1\n---\nport: 2", "another document"),
        ("config: other.yaml", "another config"),
        ("hf-overrides: {a: !!python/name:os.system }", "could not determine a constructor"),
        ("hf-overrides: &a {b: *a}", "Circular"),
        ("tensor-paralel-size: 2\npipeline-parallel-size: 2", "(?s)Did you mean.*--pipeline"),
        ("enforce-eager: 3", "true or false"),
        pytest.param("#" * (config_file.MAX_BYTES + 1), "larger than 1 MiB", id="large"),
        pytest.param(BOMB, "more than 65,536 characters", id="aliases"),
        pytest.param("a: " + "[" * 1000, "recursion", id="deep"),
    ],
)
def test_a_bad_file_is_explained(saved, text, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        options_of(f"m {saved(text)}")
    assert "sesame" not in str(raised.value)


def test_a_missing_file_is_named():
    with pytest.raises(StartupError, match=r"--config absent.yaml cannot be read: .*No such file"):
        options_of("m --config absent.yaml")


@settings(max_examples=50)
@given(st.text(), st.dictionaries(st.text(), st.integers() | st.text() | st.booleans()))
def test_values_pass_through_unchanged(tmp_path_factory, text, fields):
    path = tmp_path_factory.getbasetemp() / "values.yaml"
    path.write_text(yaml.safe_dump({"a": text, "b": fields}))
    first, second = config_file.read(str(path))
    assert (first, json.loads(second.removeprefix("--b="))) == (f"--a={text}", fields)
