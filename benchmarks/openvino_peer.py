"""OpenVINO GenAI on a GGUF file. For each line of prompts and a length, it prints the seconds."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

path, threads = sys.argv[1:]
scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 512
# By default it keeps the KV cache in 8 bits. Ours has 16.
properties = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": "f16"}
pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

for line in sys.stdin:
    prompts, length, sampling = json.loads(line)
    config = genai.GenerationConfig(do_sample=True, max_new_tokens=length, **sampling)
    inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    start = time.perf_counter()
    results = pipeline.generate(inputs, [config] * len(inputs))
    seconds = time.perf_counter() - start
    assert all(len(result.m_generation_ids[0]) == length for result in results)
    print(seconds, flush=True)
