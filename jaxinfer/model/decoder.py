"""Tokens to hidden states, and hidden states to logits. Both run under `shard_map`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.cache import StepCache
from jaxinfer.model.ffn.experts import Experts
from jaxinfer.model.ffn.mlp import MLP
from jaxinfer.model.layers import Embedding, Norm, call_traced_once
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.params import Scope
from jaxinfer.model.rope import Rotation
from jaxinfer.scheduling.plan import IMAGE, StepInputs
from jaxinfer_convert.spec import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec

# The module for each kind of part.
PARTS: dict[type, Any] = {AttentionSpec: Attention, MLPSpec: MLP, ExpertsSpec: Experts}


class DecoderLayer(nnx.Module):
    def __init__(self, scope: Scope, spec: LayerSpec) -> None:
        self.rope = spec.attention.rope if spec.attention else None
        self.mixer: Any = spec.mixer and PARTS[type(spec.mixer)](scope, spec.mixer)
        self.ffn: Any = spec.ffn and PARTS[type(spec.ffn)](scope, spec.ffn)
        if spec.mixer:
            self.mixer_norm = Norm(scope, "attention_norm", spec.norms.input)
            self.mixer_output_norm = Norm(scope, "attention_output_norm", spec.norms.output)
        if spec.ffn:
            self.ffn_norm = Norm(scope, "mlp_norm", spec.norms.input)
            self.ffn_output_norm = Norm(scope, "mlp_output_norm", spec.norms.output)

    def __call__(
        self, x: jax.Array, cache: Any, metadata: Any, rotation: Rotation | None
    ) -> tuple[jax.Array, Any]:
        """`cache` and `metadata` are of the mixer's kind, from `StepCache.read`."""
        if self.mixer:
            mixed, cache = self.mixer(self.mixer_norm(x), cache, metadata, rotation)
            x += self.mixer_output_norm(mixed)
        if self.ffn:
            x += self.ffn_output_norm(self.ffn(self.ffn_norm(x), metadata.num_tokens, x))
        return x, cache


class Decoder(nnx.Module):
    def __init__(self, scope: Scope, spec: ModelSpec) -> None:
        self.embed = Embedding(_vocabulary_scope(scope, "embed"), spec.embedding_scale)
        self.positions = (
            scope.enter("positions").array("embedding") if spec.learned_positions else None
        )
        self.layers = nnx.List(
            DecoderLayer(scope.enter(f"layers/{index}"), layer)
            for index, layer in enumerate(spec.layers)
        )
        self.takes_images = spec.vision is not None

    def __call__(
        self, inputs: StepInputs, image_rows: jax.Array, cache: StepCache, max_length: int
    ) -> jax.Array:
        """[tokens, hidden]. An IMAGE token takes its row of `image_rows` as its embedding."""
        x = self.embed(inputs.token_ids)
        if self.takes_images:
            x = jnp.where(inputs.token_ids[:, None] == IMAGE, image_rows, x)
        if self.positions is not None:
            x += self.positions[...][inputs.positions]
        rotations = {
            rope: rope and Rotation.at(inputs.positions, rope, max_length)
            for rope in dict.fromkeys(layer.rope for layer in self.layers)
        }
        for index, layer in enumerate(self.layers):
            rotation = rotations[layer.rope]
            layer_cache, metadata = cache.read(index, layer.mixer and layer.mixer.shape)
            x, layer_cache = call_traced_once(layer, x, layer_cache, metadata, rotation)
            cache.write(index, layer_cache)
        return x


class Head(nnx.Module):
    """Apart from the decoder, so that logits are computed only for the rows that need them."""

    def __init__(self, scope: Scope, spec: ModelSpec, embed: Embedding) -> None:
        self.norm = Norm(scope.enter("final_norm"), "", spec.final_norm)
        self.backend = scope.backends.matmul
        self.weight = (
            embed.weight
            if spec.tied_head
            else _vocabulary_scope(scope, "head").matrix("kernel", backend=self.backend)
        )
        self.soft_cap = spec.logit_soft_cap

    def __call__(self, hidden: jax.Array, num_rows: jax.Array) -> jax.Array:
        """[rows, this device's slice of the padded vocabulary] float32."""
        logits = self.backend.matmul(self.norm(hidden), self.weight.get_value(), num_rows)
        return self.soft_cap * jnp.tanh(logits / self.soft_cap) if self.soft_cap else logits


def _vocabulary_scope(scope: Scope, unit: str) -> Scope:
    """The head's inputs are never quantized: their error would go straight into the logits."""
    return replace(scope.enter(unit), quantizes_activations=False)
