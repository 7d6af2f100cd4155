"""Bounds on the memory of programs that are not compiled yet, in bytes on one device.

The compile tests hold them above the compilers' own figures for every family. Were one too low,
the start would compile twice.
"""

import math

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.config.sampling_params import MAX_LOGIT_BIASES
from jaxinfer.executor.programs import Programs
from jaxinfer.kernels.xla.matmul import PANEL_WEIGHTS
from jaxinfer.model.sharded import ShardedModel
from jaxinfer.model.sharding import shard_size
from jaxinfer_convert.spec import ExpertsSpec, RecurrentSpec, plain_axis

FLOAT = 4
# On an accelerator: the kernels' own buffers, and the libraries' workspaces.
WORKSPACE = 192 << 20
CODE_FOR_A_BUCKET = 40 << 20


def scratch_bytes(programs: Programs) -> int:
    model, config = programs.model, programs.config
    tower = programs.tower.scratch_estimate if programs.tower else 0
    return (
        forward_bytes(model, config) + sampler_bytes(model, config) + tower + _lora_bytes(programs)
    )


def _lora_bytes(programs: Programs) -> int:
    """An adapter on its way to a slot, and one product's factors with their results, widened."""
    if not (lora := programs.model.lora):
        return 0
    arriving = sum(like.size * like.dtype.itemsize for table in lora.shapes(1) for like in table)
    tokens = programs.config.max_step_tokens
    return arriving + FLOAT * max(
        2 * (down.size + up.size) // len(down)
        + tokens * (2 * math.prod(down.shape[1:-1]) + up.shape[-1])
        for down, up, _ in lora.shapes()
    )


def forward_bytes(model: ShardedModel, config: SchedulerConfig) -> int:
    """The residual stream and the widest product's inputs and results, each twice."""
    spec, widest = model.spec, 0
    for layer in set(spec.layers):
        active = layer.ffn.active if isinstance(layer.ffn, ExpertsSpec) else 1
        for parameter in layer.parameters(plain_axis(spec.hidden_size)).values():
            if parameter.input_axis is not None:
                inputs, outputs = (shard_size(a, model.mesh.size) for a in parameter.axes[-2:])
                rows = active if parameter.num_experts else 1
                widest = max(widest, rows * (inputs + 2 * outputs))  # gate and up are fused
        if isinstance(layer.mixer, RecurrentSpec):  # all its projections, and their convolution
            mixer = layer.mixer.parameters(plain_axis(spec.hidden_size)).values()
            results = (p.axes[-1] for p in mixer if p.input_axis is not None)
            widest = max(widest, 2 * sum(shard_size(axis, model.mesh.size) for axis in results))
    activations = 2 * FLOAT * config.max_step_tokens * (widest + spec.hidden_size)
    return activations + _panel_bytes(model) + (WORKSPACE if _is_accelerator(model) else 0)


def sampler_bytes(model: ShardedModel, config: SchedulerConfig) -> int:
    """Penalties need the most: logits, counts, biases and their result."""
    if model.pooler:
        return 4 * FLOAT * config.max_step_tokens * model.spec.hidden_size
    row = model.padded_vocab // model.mesh.size + MAX_LOGIT_BIASES
    return 4 * FLOAT * config.logits_buckets[-1] * row + _panel_bytes(model)


def code_bytes(model: ShardedModel, config: SchedulerConfig) -> int:
    """A CPU's programs are in the host's allowance."""
    return CODE_FOR_A_BUCKET * len(config.token_buckets) if _is_accelerator(model) else 0


def _panel_bytes(model: ShardedModel) -> int:
    """The portable path's panel of a block-quantized matrix: its codes, factors and weights."""
    is_portable = model.backends.experts.name == "xla"
    return 4 * FLOAT * PANEL_WEIGHTS if model.spec.blocks and is_portable else 0


def _is_accelerator(model: ShardedModel) -> bool:
    return model.mesh.devices.flat[0].platform != "cpu"
