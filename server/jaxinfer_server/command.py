"""`jaxinfer serve`."""

import argparse
import asyncio
import gc
import os
import re
import socket
import sys
from pathlib import Path

from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions, flag
from jaxinfer.errors import StartupError

KEY_VARIABLES = ("JAXINFER_API_KEY", "VLLM_API_KEY")
LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
STEP_TIMEOUT = 300
# A step takes the GIL many times, and may wait this long each time for a busy thread.
SWITCH_SECONDS = 0.001
GC_THRESHOLD = 20_000  # at Python's default, parsing a large body sets off full collections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    group.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call the model"
    )
    group.add_argument(
        "--api-key", nargs="+", metavar="KEY", help=f"also read from {' or '.join(KEY_VARIABLES)}"
    )
    group.add_argument(
        "--max-queued-requests",
        type=int,
        default=1024,
        help="requests that may wait for a slot before a 429 (default: %(default)s)",
    )
    for name, default, meaning in [
        ("--step-timeout", STEP_TIMEOUT, "after which a step counts as hung"),
        ("--shutdown-timeout", 25, "that open requests get after SIGTERM"),
        ("--client-timeout", 60, "that a client may take to send its request or to accept a write"),
    ]:
        description = f"seconds {meaning} (default: %(default)s)"
        group.add_argument(name, type=float, default=default, metavar="SECONDS", help=description)
    group.add_argument(
        "--enable-control-routes",
        action="store_true",
        help="let holders of the API key pause the engine, put it to sleep and update its weights",
    )
    group.add_argument(
        "--allow-runtime-lora-updating",
        action="store_true",
        help=f"let clients load and unload adapters; also read from {LORA_VARIABLE}",
    )
    group.add_argument(
        "--allowed-weights-path",
        metavar="DIR",
        help="the folder from which clients may have weights and adapters read",
    )
    group = parser.add_argument_group("several hosts", "A TPU slice needs none of these.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="a free port on process 0")
    group.add_argument("--num-processes", type=int, help="how many hosts there are")
    group.add_argument("--process-id", type=int, help="this host's number; 0 serves HTTP")
    EngineOptions.add_arguments(parser)
    vllm_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    vllm_options.review(vars(args), args.model)
    engine_options = EngineOptions.from_arguments(args)
    if not (args.max_queued_requests >= 0 and args.shutdown_timeout >= 0):
        raise StartupError("--max-queued-requests and --shutdown-timeout must be 0 or more.")
    if not (args.step_timeout > 0 and args.client_timeout > 0):
        raise StartupError("--step-timeout and --client-timeout must be above 0.")
    keys = args.api_key or [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]
    if not all(key.strip() for key in keys):
        raise StartupError(
            "The API key is empty. Give a key, or leave the flag and variable unset."
        )

    if args.enable_control_routes and not keys:
        raise StartupError(
            "--enable-control-routes would let any client stop the server. Give an --api-key too."
        )
    may_load_adapters = _may_load_adapters(args)
    weights_root = _weights_root(args, may_load_adapters)

    cluster_flags = args.coordinator, args.num_processes, args.process_id
    if cluster_flags != (None,) * 3 and not (
        None not in cluster_flags
        and re.fullmatch(r".+:\d+", args.coordinator)
        and 0 <= args.process_id < args.num_processes
    ):
        raise StartupError(
            "Several hosts need all of --coordinator HOST:PORT, --num-processes N and "
            "--process-id, which runs from 0 to N - 1."
        )

    with socket.socket() if args.process_id else _bind(args.host, args.port) as listener:
        gc.disable()  # the imports make no garbage, and scanning them would delay the start
        import jax
        import uvloop

        from jaxinfer.executor import multihost
        from jaxinfer.platform import cluster
        from jaxinfer.startup import load_model
        from jaxinfer_server.lifecycle import ServerOptions, serve

        gc.freeze()
        gc.enable()
        loaded = load_model(args.model, engine_options, cluster.Cluster.find(*cluster_flags))
        followers = None
        if jax.process_count() > 1:
            if not cluster.is_leader():
                multihost.follow(loaded.executors[0])
                return 0
            followers = multihost.Followers()
        control = loaded.control(followers)
        gc.freeze()  # a full collection would otherwise pause every stream to scan JAX's objects
        gc.set_threshold(GC_THRESHOLD)
        sys.setswitchinterval(SWITCH_SECONDS)
        options = ServerOptions(
            source=args.model,
            names=args.served_model_name or [args.model],
            api_keys=[key.strip() for key in keys],
            max_queued_requests=args.max_queued_requests,
            step_timeout=args.step_timeout,
            shutdown_timeout=args.shutdown_timeout,
            client_timeout=args.client_timeout,
            has_control_routes=args.enable_control_routes,
            weights_root=weights_root,
            may_load_adapters=may_load_adapters,
        )
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            return runner.run(serve(control, loaded.processor, followers, listener, options))


def _may_load_adapters(args: argparse.Namespace) -> bool:
    if args.allow_runtime_lora_updating and not args.enable_lora:
        raise StartupError("--allow-runtime-lora-updating needs --enable-lora. Add that too.")
    by_variable = os.environ.get(LORA_VARIABLE, "").strip().lower() in ("1", "true")
    return bool(args.enable_lora and (args.allow_runtime_lora_updating or by_variable))


def _weights_root(args: argparse.Namespace, may_load_adapters: bool) -> Path | None:
    if not args.enable_control_routes:
        for name in ["enable_sleep_mode", *([] if may_load_adapters else ["allowed_weights_path"])]:
            if getattr(args, name):
                raise StartupError(f"{flag(name)} needs --enable-control-routes. Add that too.")
    if args.allowed_weights_path is None:
        return None
    root = Path(args.allowed_weights_path).expanduser()
    if not (args.allowed_weights_path and root.is_dir()):
        raise StartupError(f"--allowed-weights-path {root} is no folder. Make it first.")
    return root.resolve()


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port fails at once. Listening waits until ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise StartupError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from None
    return listener
