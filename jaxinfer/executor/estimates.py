"""Bounds on the memory of programs that are not compiled yet, in bytes on one device.

The compile tests hold them above the compilers' own figures for every family. Were one too low,
the start would compile twice.
"""

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.model.sharded import ShardedModel
from jaxinfer.model.sharding import shard_size
from jaxinfer_convert.spec import ExpertsSpec, plain_axis

FLOAT = 4
COPIES = 2  # of a product's inputs and results that may be alive at once
# On an accelerator: the kernels' own buffers, and the libraries' workspaces.
WORKSPACE = 192 << 20
CODE_FOR_A_BUCKET = 40 << 20


def scratch_bytes(model: ShardedModel, config: SchedulerConfig) -> int:
    spec, devices = model.spec, model.mesh.size
    widest = 0  # of a layer's activations, for one token
    for layer in set(spec.layers):
        copies = layer.ffn.active if isinstance(layer.ffn, ExpertsSpec) else 1
        for parameter in layer.parameters(plain_axis(spec.hidden_size)).values():
            if parameter.input_axis is not None:
                # Up to three matrices are fused.
                sides = [shard_size(axis, devices) for axis in parameter.axes[-2:]]
                widest = max(
                    widest, (sides[0] + 2 * sides[1]) * (copies if parameter.num_experts else 1)
                )
    floats = config.max_step_tokens * (widest + spec.hidden_size)
    floats += config.logits_buckets[-1] * model.padded_vocab // devices
    if vision := spec.vision:
        floats += vision.side**2 * (vision.num_heads * vision.side**2 + vision.intermediate_size)
    return COPIES * FLOAT * floats + (WORKSPACE if _is_accelerator(model) else 0)


def code_bytes(model: ShardedModel, config: SchedulerConfig) -> int:
    """A CPU's programs are in the host's allowance."""
    return CODE_FOR_A_BUCKET * len(config.token_buckets) if _is_accelerator(model) else 0


def _is_accelerator(model: ShardedModel) -> bool:
    return model.mesh.devices.flat[0].platform != "cpu"
