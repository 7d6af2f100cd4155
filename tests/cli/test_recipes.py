"""Command lines of the kinds in vLLM's recipes and Helm charts, with only the model changed."""

import shlex
from pathlib import Path

import pytest

import tiny
from command_lines import options_of
from serving import Server

CONFIG = """\
kv-cache-dtype: fp8
compilation-config: '{"pass_config":{"fuse_allreduce_rms":true},"custom_ops":["+rms_norm"]}'
async-scheduling: true
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
"""
# With the context that each must give.
LINES = {
    "chart": (
        "MODEL --served-model-name opt-125m --enforce-eager --dtype bfloat16 --block-size 16 "
        "--host 0.0.0.0 --port 8000",
        32768,
    ),
    "production stack": (
        "MODEL --host 0.0.0.0 --port 8000 --no-enable-chunked-prefill --no-enable-prefix-caching "
        "--max-model-len 16384 --dtype bfloat16 --tensor-parallel-size 1 --max-num-seqs 32 "
        "--gpu_memory_utilization 0.8 --disable-log-requests",
        16384,
    ),
    "kubernetes": (
        "MODEL --trust-remote-code --enable-chunked-prefill --max_num_batched_tokens 1024",
        32768,
    ),
    "docker on an old card": (
        "--model MODEL --dtype half --swap-space 16 --max-model-len 4096 --api-key token-abc123 "
        "--uvicorn-log-level warning --guided-decoding-backend outlines --max-logprobs 50 "
        """--allowed-origins '["*"]' --disable-custom-all-reduce""",
        4096,
    ),
    "gke": (
        "--host=0.0.0.0 --port=8000 --tensor-parallel-size=4 --max-model-len=8192 --model=MODEL "
        "--download-dir=data --distributed-executor-backend=mp --disable-log-stats --seed=42",
        8192,
    ),
    "config file": ("MODEL --config Blackwell.yaml --tensor-parallel-size 1", 32768),
    "yarn": (
        """MODEL --hf-overrides '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0, """
        """"rope_theta": 1000000, "original_max_position_embeddings": 32768}}' """
        "--max-model-len 131072 --enable-auto-tool-choice --tool-call-parser hermes",
        131072,
    ),
    "reasoning": (
        "MODEL --reasoning-parser qwen3 --language-model-only --enable-prefix-caching "
        """--default-chat-template-kwargs '{"enable_thinking": false}' --max-model-len auto """
        """--override-generation-config '{"temperature": 0.7, "top_k": 20}' -O3 """
        "--enable-prompt-tokens-details --chat-template-content-format=string",
        32768,
    ),
    "text only": (
        "MODEL --limit-mm-per-prompt.video 0 --limit-mm-per-prompt.image 0 --async-scheduling "
        "--mm-encoder-tp-mode data --mm-processor-cache-gb 0 --attention-backend FLASHINFER "
        """--media-io-kwargs '{"video": {"num_frames": -1}}' --load-format fastsafetensors """
        "--data-parallel-size 2 --api-server-count 2 --tokenizer MODEL",
        32768,
    ),
    "speculation": (
        "MODEL --speculative-config.method ngram --speculative-config.num_speculative_tokens 4 "
        "--max-num-seqs 128 -cc.cudagraph_mode=PIECEWISE --generation-config vllm "
        "--structured-outputs-config.backend xgrammar --root-path /llm --max-model-len 8k",
        8000,
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder_with_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Blackwell.yaml").write_text(CONFIG)


@pytest.mark.parametrize("name", LINES)
def test_it_is_accepted(name):
    assert options_of(LINES[name][0])[1].source == "MODEL"


@pytest.mark.slow
@pytest.mark.parametrize("name", LINES)
def test_it_starts_and_answers(name):
    line, context = LINES[name]
    tiny.write_model(Path("MODEL"), max_position_embeddings=32768)
    devices = {"gke": "4", "text only": "2"}.get(name, "1")
    flags = *shlex.split(line), "--host", "127.0.0.1", "--port", "0"  # tests stay on loopback
    with Server(None, *flags, JAX_NUM_CPU_DEVICES=devices) as server:
        key = {"Authorization": "Bearer token-abc123"}
        (model,) = server.call("/v1/models", headers=key)[1]["data"]
        assert model["max_model_len"] == context
        body = {"model": model["id"], "messages": [{"role": "user", "content": "Hi"}]}
        body |= {"max_tokens": 5, "ignore_eos": True}
        status, reply = server.call("/v1/chat/completions", body, key)
        assert (status, reply["usage"]["completion_tokens"]) == (200, 5)
