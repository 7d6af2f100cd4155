"""The server's own flags, and their checks."""

import argparse
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxinfer.config.options import flag
from jaxinfer.errors import Refusals, StartupError
from jaxinfer_server import cors, tls, tracing

KEY_VARIABLES = ("JAXINFER_API_KEY", "VLLM_API_KEY")
LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
STEP_TIMEOUT = 300
VLLM_MASTER_PORT = 29501
_SWITCH = argparse.BooleanOptionalAction
# Flags of vLLM's that only this command follows.
FROM_VLLM = (
    "disable_log_stats",
    "disable_uvicorn_access_log",
    "headless",
    "master_addr",
    "master_port",
    "nnodes",
    "node_rank",
)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    source: str
    names: list[str]
    api_keys: list[str] = field(default_factory=list)
    max_queued_requests: int = 1024
    step_timeout: float = STEP_TIMEOUT
    shutdown_timeout: float = 25
    client_timeout: float = 60
    sse_keep_alive_interval: float = 0  # 0 is off
    forces_usage: bool = False
    labels_tokens_by_id: bool = False
    has_control_routes: bool = False
    weights_root: Path | None = None
    may_load_adapters: bool = False
    root_path: str = ""  # with a slash before it, and none after
    cors_policy: cors.Policy = cors.Policy()
    certificate: tls.Certificate | None = None
    traces_endpoint: str | None = None
    logs_throughput: bool = True
    logs_successes: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    group.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    group.add_argument("--uds", metavar="PATH", help="a Unix socket, in place of host and port")
    group.add_argument("--root-path", metavar="/PREFIX", help="where a proxy shows the server")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call the model"
    )
    group.add_argument(
        "--api-key", nargs="+", metavar="KEY", help=f"also read from {' or '.join(KEY_VARIABLES)}"
    )
    group.add_argument(
        "--max-queued-requests",
        type=int,
        default=ServerOptions.max_queued_requests,
        help="requests that may wait for a slot before a 429 (default: %(default)s)",
    )
    for name, meaning in [
        ("step_timeout", "after which a step counts as hung"),
        ("shutdown_timeout", "that open requests get after SIGTERM"),
        ("client_timeout", "that a client may take to send its request or to accept a write"),
        ("sse_keep_alive_interval", "after which a silent stream gets a comment; 0 is never"),
    ]:
        group.add_argument(
            flag(name),
            type=float,
            default=getattr(ServerOptions, name),
            metavar="SECONDS",
            help=f"seconds {meaning} (default: %(default)s)",
        )
    group.add_argument(
        "--enable-force-include-usage",
        action=_SWITCH,
        help="put the usage in every chunk of a chat or a completion, asked for or not",
    )
    group.add_argument(
        "--return-tokens-as-token-ids",
        action=_SWITCH,
        help="name the tokens in logprobs as token_id:N, unless a request says otherwise",
    )
    group.add_argument(
        "--enable-control-routes",
        action=_SWITCH,
        help="let holders of the API key pause the engine, put it to sleep and update its weights",
    )
    group.add_argument(
        "--allow-runtime-lora-updating",
        action=_SWITCH,
        help=f"let clients load and unload adapters; also read from {LORA_VARIABLE}",
    )
    group.add_argument(
        "--allowed-weights-path",
        metavar="DIR",
        help="the folder from which clients may have weights and adapters read",
    )
    group.add_argument(
        "--otlp-traces-endpoint", metavar="URL", help="send a span for each request there"
    )
    tls.add_arguments(parser)
    cors.add_arguments(parser)
    group = parser.add_argument_group("several hosts", "A TPU slice needs none of these.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="a free port on process 0")
    group.add_argument("--num-processes", type=int, help="how many hosts there are")
    group.add_argument("--process-id", type=int, help="this host's number; 0 serves HTTP")


def server_options(args: argparse.Namespace) -> ServerOptions:
    keys = args.api_key or [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]
    by_variable = os.environ.get(LORA_VARIABLE, "").strip().lower() in ("1", "true")
    may_load_adapters = bool(args.enable_lora and (args.allow_runtime_lora_updating or by_variable))
    root_path = f"/{(args.root_path or '').strip('/')}".rstrip("/")
    weights_root = args.allowed_weights_path and Path(args.allowed_weights_path).expanduser()
    with Refusals() as refusals:
        for is_wrong, message in [
            (not args.model, "No model is named. Give MODEL, --model, or `model` in --config."),
            (
                not (args.max_queued_requests >= 0 and args.shutdown_timeout >= 0),
                "--max-queued-requests and --shutdown-timeout must be 0 or more.",
            ),
            (
                not (args.step_timeout > 0 and args.client_timeout > 0),
                "--step-timeout and --client-timeout must be above 0.",
            ),
            (
                not (args.sse_keep_alive_interval == 0 or args.sse_keep_alive_interval >= 0.1),
                "--sse-keep-alive-interval must be 0.1 or more, or 0 for no comments.",
            ),
            (
                not all(key.strip() for key in keys),
                "The API key is empty. Give a key, or leave the flag and variable unset.",
            ),
            (
                args.enable_control_routes and not keys,
                "--enable-control-routes would let any client stop the server. "
                "Give an --api-key too.",
            ),
            (
                args.allow_runtime_lora_updating and not args.enable_lora,
                "--allow-runtime-lora-updating needs --enable-lora. Add that too.",
            ),
            (
                args.enable_sleep_mode and not args.enable_control_routes,
                "--enable-sleep-mode needs --enable-control-routes. Add that too.",
            ),
            (
                weights_root and not (args.enable_control_routes or may_load_adapters),
                "--allowed-weights-path needs --enable-control-routes. Add that too.",
            ),
            (
                weights_root is not None and not (weights_root and weights_root.is_dir()),
                f"--allowed-weights-path {weights_root} is no folder. Make it first.",
            ),
            (
                re.search(r"[?#\s]|//", root_path),
                "--root-path takes only the path of a URL, such as /llm.",
            ),
        ]:
            if is_wrong:
                refusals.add(message)
        with refusals.noting():
            policy = cors.Policy.from_arguments(args)
        with refusals.noting():
            certificate = tls.Certificate.from_arguments(args)
        if args.otlp_traces_endpoint:
            tracing.check(args.otlp_traces_endpoint)
    return ServerOptions(
        source=args.model,
        names=args.served_model_name or [args.model],
        api_keys=[key.strip() for key in keys],
        max_queued_requests=args.max_queued_requests,
        step_timeout=args.step_timeout,
        shutdown_timeout=args.shutdown_timeout,
        client_timeout=args.client_timeout,
        sse_keep_alive_interval=args.sse_keep_alive_interval,
        forces_usage=bool(args.enable_force_include_usage),
        labels_tokens_by_id=bool(args.return_tokens_as_token_ids),
        has_control_routes=bool(args.enable_control_routes),
        weights_root=weights_root.resolve() if weights_root else None,
        may_load_adapters=may_load_adapters,
        root_path=root_path,
        cors_policy=policy,
        certificate=certificate,
        traces_endpoint=args.otlp_traces_endpoint,
        logs_throughput=not args.disable_log_stats,
        logs_successes=not args.disable_uvicorn_access_log,
    )


def cluster_flags(args: argparse.Namespace) -> tuple[Any, Any, Any]:
    """The coordinator, the number of hosts and this one's, from our flags or from vLLM's."""
    coordinator, count, index = args.coordinator, args.num_processes, args.process_id
    if (args.nnodes or "1", args.node_rank or "0") != ("1", "0"):
        address = args.master_addr or "127.0.0.1"
        address = f"[{address}]" if ":" in address else address
        coordinator = coordinator or f"{address}:{args.master_port or VLLM_MASTER_PORT}"
        try:
            count, index = int(args.nnodes or 1), int(args.node_rank or 0)
        except ValueError:
            raise StartupError("--nnodes and --node-rank must be whole numbers.") from None
    if args.headless and not index:
        raise StartupError("--headless needs a --node-rank above 0: the first host serves HTTP.")
    flags = coordinator, count, index
    if flags != (None,) * 3 and not (
        None not in flags and re.fullmatch(r".+:\d+", coordinator) and 0 <= index < count
    ):
        raise StartupError(
            "Several hosts need all of --coordinator HOST:PORT, --num-processes N and "
            "--process-id, which runs from 0 to N - 1."
        )
    return flags
