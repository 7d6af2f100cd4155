"""The flags of `vllm serve` 0.36, and common ones of its older releases, that are not jaxinfer's.

A flag is refused if leaving it out would change the answers, the API, or where the model runs.
One that only tunes vLLM's own machinery is accepted, with a log line.

In the tables, `--a` is a switch, `--a=` takes a value and `--a=...` takes several. A refused flag
is still accepted where it asks for nothing: `--a` when it is off, `--a=x|y` with those values, and
`--a={x|y}` with a JSON object of only those keys.
"""

# Other spellings. A name with a dot is a key of a JSON flag.
RENAMED = {
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-r": "--node-rank",
    "-sc": "--speculative-config",  # for its keys after dots
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--logging-config.formatter": "--log-format",
    "--logging-config.log_level": "--log-level",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--override-pooler-config": "--pooler-config",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--structured-outputs-config.reasoning_parser": "--reasoning-parser",
}

# Why each has nothing to do.
NO_EFFECT = {
    "jaxinfer never runs a model's own code": """
        --trust-remote-code --code-revision= --model-impl=""",
    "the model's Hugging Face or GGUF files are read": "--config-format=",
    "JAX takes the accelerator that it finds, unless JAX_PLATFORMS says otherwise": "--device=",
    "every step is a program that XLA compiles": """
        --enforce-eager --compilation-config= --optimization-level= --performance-mode=
        --cudagraph-capture-sizes=... --cuda-graph-sizes=... --max-cudagraph-capture-size=
        --max-seq-len-to-capture= --cudagraph-metrics --jit-monitor-mode= --jit-monitor-verbose""",
    "the kernels are jaxinfer's own, and are chosen for the device": """
        --attention-config= --kernel-config= --ir-op-priority= --monokernel --moe-backend=
        --linear-backend= --enable-flashinfer-autotune --sparse-indexer-topk-backend=
        --disable-cascade-attn --gdn-prefill-backend= --kda-prefill-backend= --kda-decode-backend=
        --mamba-backend= --mamba-prefill-backend= --mamba-ssu-algorithm= --mm-encoder-attn-backend=
        --use-fp64-gumbel --enable-batch-sharded-sampling --allow-deprecated-quantization""",
    "weights are converted once, and then read from the cache": """
        --safetensors-load-strategy= --safetensors-prefetch-num-threads= --ignore-patterns=...
        --safetensors-prefetch-block-size= --model-loader-extra-config= --use-tqdm-on-load
        --release-weight-page-cache --pt-load-map-location= --shuffle-safetensors-files
        --max-parallel-loading-workers= --enable-ep-weight-filter""",
    "prefill is always chunked; --max-num-batched-tokens sets the chunk": """
        --enable-chunked-prefill --disable-chunked-mm-input --max-num-scheduled-tokens=
        --long-prefill-token-threshold= --long-prefill-token-threshold-adaptive
        --max-num-partial-prefills= --max-long-partial-prefills=""",
    "the host always plans a step while the device runs the last": """
        --async-scheduling --async-scheduling-depth= --num-scheduler-steps=""",
    "the scheduler is tuned by --max-num-seqs and --max-num-batched-tokens alone": """
        --max-num-active-seqs= --scheduler-reserve-full-isl --watermark= --enable-prefill-hold
        --prefill-schedule-interval= --prefill-hold-ttft-weight= --prefill-hold-max-wait=
        --cache-aware-admission-window= --cache-aware-admission-threshold=""",
    "preempted requests are recomputed, never swapped": "--swap-space= --preemption-mode=",
    "one cache manager serves every kind of layer": """
        --disable-hybrid-kv-cache-manager --use-v2-block-manager --enable-extensible-kv-cache
        --prefix-caching-hash-algo= --prefix-cache-retention-interval= --prefix-match-unit=
        --kv-sharing-fast-prefill --swa-bounded-replay""",
    "an FP8 cache has no scales": "--calculate-kv-scales",
    "recurrent state is float32, and is cached at the ends of prompts and replies": """
        --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-block-size= --mamba-cache-mode=
        --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds= --use-replayssm
        --replayssm-buffer-len= --enable-mamba-shared-prefix-checkpoint""",
    "nothing is offloaded or sent to another server": """
        --kv-offloading-backend= --offload-backend= --offload-num-in-group= --offload-params=...
        --offload-prefetch-step= --cpu-offload-params=... --max-num-inflight-kv-loads=
        --max-async-kv-loads-per-step=""",
    "one process drives all of a host's devices": """
        --distributed-executor-backend= --worker-use-ray --ray-workers-use-nsight
        --data-parallel-backend= --data-parallel-address= --data-parallel-rpc-port=
        --data-parallel-coordinator-startup-timeout-seconds= --data-parallel-supervisor-port=
        --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s= --dp-sync-interval=
        --dp-supervisor-probe-failure-threshold= --disable-nccl-for-dp-synchronization
        --headless-client-handshake-address= --enable-shm-tensor-arena""",
    "XLA schedules the collectives": """
        --disable-custom-all-reduce --all2all-backend= --all2all-timeout-seconds= --enable-hc-sp
        --enable-dbo --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold=
        --dbo-schedule= --dcp-comm-backend= --dcp-q-replicate --dcp-kv-cache-interleave-size=
        --cp-kv-cache-interleave-size= --pp-microbatch-min-tokens=""",
    "experts stay on the devices where they were loaded": """
        --enable-eplb --eplb-config= --expert-placement-strategy=""",
    "--step-timeout ends a server whose step hangs": """
        --distributed-timeout-seconds= --cpu-distributed-timeout-seconds= --watchdog-config=""",
    "sleep frees the devices' memory with no special allocator": """
        --sleep-mode-backend= --sleep-mode-offload-cudagraph --enable-cumem-allocator
        --enable-nccl-comm-suspend""",
    "an adapter is sharded as its base's weights are, and any layout of PEFT's is read": """
        --fully-sharded-loras --lora-split-k-reduction= --specialize-active-lora
        --lora-extra-vocab-size= --max-expert-lora-rank= --max-lora-cls-labels=
        --enable-mixed-moe-lora-format""",
    "images are prepared on the host, within the memory budget, and stay where they were typed": """
        --mm-processor-cache-gb= --mm-processor-cache-type= --disable-mm-preprocessor-cache
        --mm-hasher-algorithm= --mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name=
        --mm-tensor-ipc= --mm-ipc-gpu-memory-gb= --mm-processor-device= --mm-device-do-normalize
        --skip-mm-profiling --encoder-cache-size= --interleave-mm-strings""",
    "the vision tower is sharded and typed as jaxinfer finds best": """
        --mm-encoder-tp-mode= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-margin= --mm-encoder-fp8-scale-save-every-wrap""",
    "video is not served": "--video-pruning-rate= --video-pruning-method=",
    "tool calls are always parsed": "--enable-auto-tool-choice",
    "reasoning is always parsed, unless --reasoning-parser is none": "--enable-reasoning",
    "the template shows which form of content it takes": "--chat-template-content-format=",
    "llguidance runs every grammar": "--guided-decoding-backend=",
    "each token is streamed at once, and merged only for a slow reader": "--stream-interval=",
    "it is always on": """
        --enable-prompt-tokens-details --enable-request-id-headers
        --enable-tokenizer-info-endpoint""",
    "one process serves HTTP, with limits of its own": """
        --api-server-count= --disable-frontend-multiprocessing --renderer-num-workers=
        --h11-max-incomplete-event-size= --h11-max-header-count= --max-tokenize-tokens=
        --endpoint-plugin-stop-timeout=""",
    "there are no such routes": """
        --disable-fastapi-docs --enable-offline-docs --cohere-is-reasoning-model --cohere-format=
        --enable-flash-late-interaction""",
    "the log holds counts, timings and reasons, never content; --log-level sets how much": """
        --disable-log-requests --max-log-len= --enable-log-deltas --log-error-stack
        --uvicorn-log-level= --aggregate-engine-logging --enable-logging-iteration-details""",
    "health and metrics are never logged": "--disable-access-log-for-endpoints=",
    "/metrics always has the same series, with the load among them": """
        --show-hidden-metrics-for-version= --kv-cache-metrics --kv-cache-metrics-sample=
        --enable-mfu-metrics --enable-server-load-tracking""",
    "a span always has the times of the queue, prefill and decode": "--collect-detailed-traces=...",
    "replies have no fingerprint": "--fingerprint-mode=",
    "most of vLLM's variables are not read": "--fail-on-environ-validation",
    # `jaxinfer serve` takes these out and follows them.
    "only `jaxinfer serve` has such a log": "--disable-log-stats --disable-uvicorn-access-log",
    "only `jaxinfer serve` joins other hosts": "--master-addr= --master-port=",
}

# What to do instead of each.
REFUSED = {
    "set HF_TOKEN": "--hf-token=",  # a command does so itself
    "only `jaxinfer serve` joins other hosts": "--nnodes=1 --node-rank=0 --headless",
    "use --runner pooling for embeddings and scores": "--task=auto|generate",
    "use --tensor-parallel-size for more devices": """
        --pipeline-parallel-size=1 --decode-context-parallel-size=1
        --prefill-context-parallel-size=1""",
    "--data-parallel-size is for one host; put a server on each, behind a load balancer": """
        --data-parallel-rank=0 --data-parallel-start-rank=0 --data-parallel-size-local=
        --data-parallel-hybrid-lb --data-parallel-external-lb --enable-elastic-ep
        --data-parallel-multi-port-external-lb --elastic-ep-max-dp-size=""",
    "a failed server exits, for its supervisor to restart": """
        --enable-fault-tolerance --fault-tolerance-config={}""",
    "set CUDA_VISIBLE_DEVICES or TPU_VISIBLE_CHIPS": "--device-ids=",
    "start jaxinfer under numactl": "--numa-bind --numa-bind-nodes=... --numa-bind-cpus=...",
    "weights stay on the devices; make them fit with --quantization or more devices": """
        --cpu-offload-gb=0 --offload-group-size=0""",
    "size the KV cache with --num-blocks or --gpu-memory-utilization": "--kv-cache-memory-bytes=",
    "--kv-cache-dtype is for all layers": "--kv-cache-dtype-skip-layers=...",
    "the KV cache stays in this server; send a whole conversation to one server": """
        --kv-offloading-size=0 --kv-transfer-config={} --kv-events-config={} --ec-transfer-config={}
        --ec-events-config={} --ec-manager-config={} --enable-scale-out --mm-encoder-only
        --mm-tensor-refs-config={} --model-share-config={}""",
    "use --quantization, or a checkpoint that is quantized already": """
        --quantization-config={} --mm-encoder-fp8-scale-save-path=""",
    "it is for a plugin of vLLM's; see --quantization and --tensor-parallel-size": """
        --additional-config={}""",
    "change the config with --hf-overrides": "--hf-config-path=",
    "use a --max-model-len within the window": "--disable-sliding-window",
    "tokenizer.json is used, or else tokenizer.model; --tokenizer names another folder": """
        --tokenizer-mode=auto|hf|slow|mistral""",
    "send token ids as the `prompt` of /v1/completions, with `return_token_ids`": """
        --skip-tokenizer-init --tokens-only --enable-prompt-token-ids""",
    "send text, token ids or images": "--enable-prompt-embeds --enable-mm-embeds",
    "local files are never read for a client; send data URLs": "--allowed-local-media-path=",
    "images are decoded in one way; --mm-processor-kwargs sets their size": """
        --media-io-kwargs={video|audio} --trust-request-mm-kwargs""",
    "adapters follow --dtype": "--lora-dtype=auto",
    "a slot holds an adapter of any of the projections": "--lora-target-modules=...",
    "give such an adapter as MODEL, which merges it": """
        --enable-tower-connector-lora --enable-lora-embedding-modules --enable-moe-shared-loras
        --default-mm-loras={}""",
    "no plugin is loaded; calls and reasoning are parsed as the template writes them": """
        --tool-parser-plugin= --reasoning-parser-plugin= --reasoning-config={}""",
    "no plugin is loaded; send `logit_bias`, `bad_words` or `structured_outputs`": """
        --logits-processors=... --logits-processor-pattern= --masked-token-ids=...""",
    "no plugin is loaded; build on `LLM` or `AsyncLLM`": """
        --io-processor-plugin= --model-class-overrides={} --scheduler-cls= --worker-cls=auto
        --worker-extension-cls=""",
    "no plugin is loaded; put a proxy in front": "--middleware=",
    "new weights come from a folder, through --enable-control-routes": """
        --weight-transfer-config={} --sleep-preserve-parameter-names=...""",
    "a start with a warm cache takes seconds": "--checkpoint-prepare-on-startup",
    "no such model or output is served; use vLLM for it": """
        --diffusion-config={} --engram-config={} --watermark-config={} --aux-output-config={}
        --enable-return-routed-experts --return-sampling-mask --enable-trace-replay""",
    "llguidance runs every grammar, and its settings are fixed": """
        --structured-outputs-config={backend|disable_fallback}""",
    "use --chat-template": "--trust-request-chat-template",
    "send an effort that the template knows, or set --default-chat-template-kwargs": """
        --reasoning-effort-map={} --anthropic-disabled-thinking-effort=auto""",
    "a reply's role is assistant": "--response-role=assistant",
    "leave `tools` out of such requests": "--exclude-tools-when-tool-choice-none",
    "send `strict: true` with each tool": "--tool-strict-level=auto",
    "no tool is run here; the client runs them": "--tool-server=",
    "use --max-queued-requests, which counts those beyond --max-num-seqs": """
        --max-num-queued-reqs= --max-num-queued-tokens=""",
    "use HTTP": "--grpc --grpc-port=",
    "use --profile DIR": "--profiler-config={} --enable-layerwise-nvtx-tracing",
    "use --log-level and --log-format": "--logging-config={} --log-config-file=",
    "content is never logged; record it in a proxy": "--enable-log-outputs",
    "a request's timings are in its log line and its span": """
        --enable-per-request-metrics --per-request-spec-decode-metrics=none""",
    "histograms have vLLM's default edges, and some more": "--custom-histogram-buckets={}",
    "replies have no fingerprint; tell servers apart by --served-model-name": """
        --fingerprint-value=""",
}
