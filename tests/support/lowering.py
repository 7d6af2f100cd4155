"""A TPU's programs as far as they get without its compiler: through Pallas, into Mosaic."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import jax
import tokamax

from jaxinfer.executor import program
from jaxinfer.platform.targets import Target

KINDS = {"v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


@dataclass(frozen=True)
class StandIn:
    id: int
    device_kind: str
    platform = "tpu"
    client = None
    num_cores = 1
    process_index = 0


@contextmanager
def _stand_ins(target):
    with tokamax.config.cross_compile(True):
        yield [StandIn(index, KINDS[target.name]) for index in range(target.count)]


@contextmanager
def lowering_only():
    """Inside it, a Target needs no libtpu, and a Program's executable is its lowered text."""

    def lower(function, arguments, *_, **options):
        def abstract(leaf):
            sharding = jax.NamedSharding(leaf.sharding.mesh.abstract_mesh, leaf.sharding.spec)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        traced = jax.jit(function, **options).trace(*jax.tree.map(abstract, arguments))
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    def shard_map(function, mesh, **options):
        return real_shard_map(function, mesh=mesh.abstract_mesh, **options)

    real_shard_map = jax.shard_map
    with (
        mock.patch.object(Target, "devices", _stand_ins),
        mock.patch.object(program, "compiled", lower),
        mock.patch.object(jax, "shard_map", shard_map),
    ):
        yield
