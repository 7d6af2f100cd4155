"""`jaxinfer plan`."""

import argparse
import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING

from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions
from jaxinfer.errors import StartupError
from jaxinfer.platform.targets import CHIPS, Target, stay_offline
from jaxinfer_convert.errors import CheckpointError

if TYPE_CHECKING:
    from jaxinfer.executor.forecast import Forecast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; only its config is read")
    parser.add_argument(
        "--target", required=True, help=f"{', '.join(CHIPS)}, with a device count: v5e-8"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    EngineOptions.add_arguments(parser)
    vllm_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options, target = vllm_options.engine_options(args), Target.parse(args.target)
    stay_offline()
    # XLA logs a harmless error when a program's arguments exceed 80% of a GPU's memory.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from jaxinfer.executor.forecast import forecast
    from jaxinfer.startup import model_overrides
    from jaxinfer_convert.locate import read_architecture

    overrides = model_overrides(args.model, options)
    spec = read_architecture(args.model, options.revision, options.download_path, overrides)
    draft = None
    if (speculative := options.speculative) and speculative.model:
        draft = read_architecture(speculative.model, speculative.revision, options.download_path)
    try:
        result = forecast(spec, target, options, draft)
    except (StartupError, CheckpointError):
        raise
    except Exception as error:  # compilers fail with errors of many types
        raise StartupError(
            f"The step does not compile for {target} ({error!r:.500}). Check that such a target "
            "exists, or try a lower --max-num-batched-tokens or --attention-backend xla."
        ) from None
    if args.json:
        print(json.dumps(asdict(result), indent=1))
    else:
        _print_table(result)
    return 0 if result.fits else 1


def _print_table(result: "Forecast") -> None:
    def size(count: int) -> str:
        return f"{count / 2**30:.2f} GiB"

    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}" if count == 1 else f"{count} {noun}s"

    machines = f"{counted(result.chips, 'chip')} on {counted(result.hosts, 'host')}"
    if result.gcloud_type:
        machines += f", which gcloud calls {result.gcloud_type}"
    for name, value in {
        "Target": f"{result.target}, using {result.devices_used} of its devices",
        "Machines": machines,
        "Fits": "yes" if result.fits else "no",
        "Attention": f"{result.attention}, in {result.dtype}",
        "Memory, each device": size(result.memory_bytes_per_device),
        "  weights": size(result.weight_bytes_per_device),
        "  scratch": size(result.scratch_bytes_per_device),
        "  program code": size(result.code_bytes_per_device),
        "  KV pool": size(result.kv_bytes_per_device),
        "  state pool": result.num_states
        and f"{size(result.state_bytes_per_device)}, for {counted(result.num_states, 'state')}",
        "KV capacity": f"{result.kv_tokens:,} tokens",
        "Context": f"{result.max_model_len:,} tokens",
        "Decode bound": result.decode_bound
        and f"{result.decode_bound:,.0f} tokens/s for one stream",
        "Prefill bound": f"{result.prefill_bound:,.0f} tokens/s",
    }.items():
        if value:
            print(f"{name:<21}{value}")
    origin = "from the compiler" if result.compiled else "estimated"
    print(f"\nMemory is {origin}. Speeds are roofline bounds, not measurements.")
    if result.advice:
        print(result.advice)
