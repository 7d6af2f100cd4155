"""`jaxinfer serve`."""

import argparse
import gc
import sys
from typing import TYPE_CHECKING, Any

from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions
from jaxinfer.errors import Refusals
from jaxinfer_convert import progress
from jaxinfer_server import listener, options

if TYPE_CHECKING:
    from jaxinfer.startup import LoadedModel
    from jaxinfer_server.lifecycle import Engine

# A step takes the GIL many times, and may wait this long each time for a busy thread.
SWITCH_SECONDS = 0.001
GC_THRESHOLD = 20_000  # at Python's default, parsing a large body sets off full collections


class _OneModel(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, option_string: Any = None) -> None:
        if args.model and args.model != value:
            parser.error(f"{args.model} and {value} are both named as the model. Give one.")
        args.model = value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", action=_OneModel, help="another way to give MODEL")
    parser.add_argument(
        "model",
        nargs="?",
        action=_OneModel,
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help=MODEL_HELP,
    )
    parser.add_argument(
        "--config", metavar="FILE.yaml", help="flags in a file; the command line wins over it"
    )
    options.add_arguments(parser)
    EngineOptions.add_arguments(parser)
    vllm_options.add_arguments(parser)


def read_options(
    args: argparse.Namespace,
) -> tuple[EngineOptions, options.ServerOptions, tuple[Any, Any, Any]]:
    """The engine's, the server's and the cluster's. All their faults are refused at once."""
    with Refusals() as refusals:
        with refusals.noting():
            others = vars(args) | dict.fromkeys(options.FROM_VLLM)
            engine = vllm_options.engine_options(argparse.Namespace(**others))
        with refusals.noting():
            server = options.server_options(args)
        cluster = options.cluster_flags(args)
    return engine, server, cluster


def run(args: argparse.Namespace) -> int:
    engine_options, server_options, cluster_flags = read_options(args)
    loader = _Loader(args.model, engine_options, cluster_flags)
    if cluster_flags[2]:  # not the leader, so it needs no port
        loader.load()
        return loader.follow()
    with listener.listening(args.host, args.port, args.uds) as sock:
        import uvloop

        from jaxinfer_server.lifecycle import serve

        code = uvloop.run(serve(loader.load, sock, server_options))
    return loader.follow() if code is None else code


class _Loader:
    def __init__(self, model: str, engine_options: EngineOptions, cluster_flags: Any) -> None:
        self._model = model
        self._options = engine_options
        self._cluster_flags = cluster_flags
        self._loaded: LoadedModel

    def load(self) -> "Engine | None":
        """None on a host that follows another. A TPU slice's hosts learn that only here."""
        with progress.phase("Starting JAX"):
            gc.disable()  # the imports make no garbage, and scanning them would delay the start
            import jax

            import jaxinfer_server.app  # noqa: F401 - or else the event loop would import it
            from jaxinfer.executor import multihost
            from jaxinfer.platform import cluster
            from jaxinfer.startup import load_model
            from jaxinfer_server.lifecycle import Engine

            gc.freeze()
            gc.enable()
        hosts = cluster.Cluster.find(*self._cluster_flags)
        self._loaded = loaded = load_model(self._model, self._options, hosts)
        followers = None
        if jax.process_count() > 1:
            if not cluster.is_leader():
                return None
            followers = multihost.Followers()
        control = loaded.control(followers)
        gc.freeze()  # a full collection would otherwise pause every stream to scan JAX's objects
        gc.set_threshold(GC_THRESHOLD)
        sys.setswitchinterval(SWITCH_SECONDS)
        return Engine(control, loaded.processor, followers)

    def follow(self) -> int:
        from jaxinfer.executor import multihost

        multihost.follow(self._loaded.executors[0])
        return 0
