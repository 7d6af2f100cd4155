"""A whole model for one device, built from its config before any weight is read."""

from dataclasses import replace
from typing import Any

from flax import nnx

from jaxinfer.config.resolved import ModelConfig
from jaxinfer.kernels.selection import Backends, select_backends
from jaxinfer.model.decoder import Decoder, Head
from jaxinfer.model.mixers.attention import attention_shape
from jaxinfer.model.mixers.latent import latent_shape
from jaxinfer.model.mixers.recurrent import recurrence_shape
from jaxinfer.model.params import Scope
from jaxinfer.model.pooler import Pooler
from jaxinfer.model.precision import served_formats
from jaxinfer.model.sharding import with_expert_sharding
from jaxinfer.model.vision.attention import image_attention_shape
from jaxinfer.model.vision.native import NativeTower
from jaxinfer.model.vision.tower import VisionTower
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import SharedKV
from jaxinfer_convert.spec import AttentionSpec, Parameters, RecurrentSpec


class CausalLM(nnx.Module):
    """Its children are compiled as separate programs."""

    def __init__(self, config: ModelConfig, backends: Backends, tp_size: int) -> None:
        spec, stored = config.spec, stored_parameters(config)
        scope = Scope(
            stored=stored,
            formats=served_formats(config, backends.matmul, stored, tp_size),
            stored_block=spec.quantization.block if spec.quantization else 0,
            backends=backends,
            tp_size=tp_size,
            quantizes_activations=config.quantizes_activations,
        )
        self.decoder = Decoder(replace(scope, takes_adapters=config.lora is not None), spec)
        self.head = Head(scope, spec, self.decoder.embed) if spec.has_head else None
        self.pooler = Pooler(scope, spec, config.pooler.pooling_type) if config.pooler else None
        tower = NativeTower if spec.vision and spec.vision.native else VisionTower
        self.vision = tower(scope, spec.vision) if spec.vision else None
        self.block_size = config.kernels.block_size

    def cache_layout(self) -> CacheLayout:
        specs = [layer.mixer and layer.mixer.cache_spec for layer in self.decoder.layers]
        if self.decoder.encoder_inputs:  # no later step reads its KV, so layers share a page
            specs[1:] = [SharedKV(0)] * (len(specs) - 1)
        return CacheLayout.of(specs, self.block_size)


def stored_parameters(config: ModelConfig) -> Parameters:
    return with_expert_sharding(config.spec.parameters(), config.expert_parallel)


def backends_for(config: ModelConfig, device: Any, tp_size: int) -> Backends:
    shapes = dict.fromkeys(
        attention_shape(spec, tp_size)
        if isinstance(spec, AttentionSpec)
        else latent_shape(spec, tp_size)
        for spec in config.spec.attentions
    )
    if (vision := config.spec.vision) and vision.native:
        shapes[image_attention_shape(vision.num_heads, vision.head_dim)] = None
    mixers = (layer.mixer for layer in config.spec.layers)
    recurrent = [recurrence_shape(m, tp_size) for m in mixers if isinstance(m, RecurrentSpec)]
    return select_backends(config.kernels, device, [*shapes, *recurrent])
