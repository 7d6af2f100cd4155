"""Tokens to hidden states, and hidden states to logits. Both run under `shard_map`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.cache import StepCache
from jaxinfer.model.encoder import EncoderInputs
from jaxinfer.model.ffn.experts import Experts
from jaxinfer.model.ffn.mlp import MLP
from jaxinfer.model.layer_inputs import InputGate, LayerInputs
from jaxinfer.model.layers import Embedding, Norm, call_traced_once, in_order
from jaxinfer.model.mixers.attention import Attention, SharedCache
from jaxinfer.model.mixers.latent import LatentAttention
from jaxinfer.model.mixers.recurrent import GatedDelta, Mamba, ShortConv
from jaxinfer.model.params import Scope
from jaxinfer.model.rope import Rotation, rotation_at
from jaxinfer.model.vision.inputs import rope_positions
from jaxinfer.scheduling.plan import IMAGE, StepInputs
from jaxinfer_convert.spec import (
    AttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    LayerInputsSpec,
    LayerSpec,
    MambaSpec,
    MLPSpec,
    ModelSpec,
    ShortConvSpec,
)

# The module for each kind of part.
PARTS: dict[type, Any] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    ShortConvSpec: ShortConv,
    GatedDeltaSpec: GatedDelta,
    MambaSpec: Mamba,
    MLPSpec: MLP,
    ExpertsSpec: Experts,
}


class DecoderLayer(nnx.Module):
    def __init__(self, scope: Scope, spec: LayerSpec, inputs: LayerInputsSpec | None) -> None:
        self.rope = spec.attention.rope if spec.attention else None
        self.mixer: Any = spec.mixer and PARTS[type(spec.mixer)](scope, spec.mixer)
        self.ffn: Any = spec.ffn and PARTS[type(spec.ffn)](scope, spec.ffn)
        if spec.mixer:
            self.mixer_norm = Norm(scope, "attention_norm", spec.norms.input)
            self.mixer_output_norm = Norm(scope, "attention_output_norm", spec.norms.output)
        if spec.ffn:
            self.ffn_norm = Norm(scope, "mlp_norm", spec.norms.input)
            self.ffn_output_norm = Norm(scope, "mlp_output_norm", spec.norms.output)
        self.rows, self.branch_scale = scope.backends.rows, spec.branch_scale
        self.norms_after_sum = spec.norms.after_sum
        self.input_gate = InputGate(scope, inputs) if inputs else None
        self.scale = scope.array("scale") if spec.learned_scale else None

    def __call__(
        self, x: jax.Array, cache: Any, metadata: Any, rotation: Rotation | None, own_input: Any
    ) -> tuple[jax.Array, Any]:
        """`cache` and `metadata` are of the mixer's kind, from `StepCache.read`."""
        if self.mixer:
            mixed, cache = self.mixer(self.mixer_norm(x), cache, metadata, rotation)
            x = self._add(x, mixed, self.mixer_output_norm)
        if self.ffn:
            fed = self.ffn(self.ffn_norm(x), metadata.num_tokens, x)
            x = self._add(x, fed, self.ffn_output_norm)
        if self.input_gate:
            x += self.input_gate(x, own_input, metadata.num_tokens)
        return x if self.scale is None else x * self.scale[...], cache

    def _add(self, x: jax.Array, branch: jax.Array, norm: Norm) -> jax.Array:
        if self.norms_after_sum:
            return norm(self.rows.add_scaled(x, branch, self.branch_scale))
        return self.rows.add_scaled(x, norm(branch), self.branch_scale)


class Decoder(nnx.Module):
    def __init__(self, scope: Scope, spec: ModelSpec) -> None:
        self.embed = Embedding(_vocabulary_scope(scope, "embed"), spec.embedding_scale)
        self.positions = (
            scope.enter("positions").array("embedding") if spec.learned_positions else None
        )
        self.encoder_inputs = EncoderInputs(scope, spec.encoder) if spec.encoder else None
        self.layers = nnx.List(
            DecoderLayer(scope.enter(f"layers/{index}"), layer, spec.layer_inputs)
            for index, layer in enumerate(spec.layers)
        )
        self.layer_inputs = (
            LayerInputs(scope, spec.layer_inputs, len(spec.layers)) if spec.layer_inputs else None
        )
        # For each layer that shares keys and values, the layer that makes them.
        sources = [layer.kv_source for layer in spec.layers]
        self.kv_makers = tuple(i if i in sources else source for i, source in enumerate(sources))
        self.vision = spec.vision

    def __call__(
        self, inputs: StepInputs, images: jax.Array | None, cache: StepCache, max_length: int
    ) -> jax.Array:
        """[tokens, hidden]. `images` is from `image_embeddings`, if a vision tower is served."""
        x = self.embed(inputs.token_ids)
        is_image = inputs.token_ids[:, None] <= IMAGE
        if images is not None:
            x = jnp.where(is_image, images[0], x)
        if self.positions is not None:
            table, encoder = self.positions[...], self.encoder_inputs
            x = encoder(x, table, inputs) if encoder else x + table[inputs.positions]
        rotations = {
            rope: rope and rotation_at(rope_positions(inputs, rope, self.vision), rope, max_length)
            for rope in dict.fromkeys(layer.rope for layer in self.layers)
        }
        own_inputs: Any = [None] * len(self.layers)
        if self.layer_inputs:
            own_inputs = self.layer_inputs(inputs.token_ids, x, inputs.query_lens.sum())
        shared_kv: dict[int, Any] = {}
        for index, (layer, maker) in enumerate(zip(self.layers, self.kv_makers, strict=True)):
            rotation = rotations[layer.rope]
            layer_cache, metadata = cache.read(index, layer.mixer and layer.mixer.shape)
            if maker is not None:
                layer_cache = SharedCache(layer_cache, shared_kv.get(maker))
            x, layer_cache = call_traced_once(
                layer, x, layer_cache, metadata, rotation, own_inputs[index]
            )
            if maker is not None:
                layer_cache, shared_kv[maker] = layer_cache
            cache.write(index, layer_cache)
            if images is not None and index + 1 < len(images):  # deepstack
                x += jnp.where(is_image, images[index + 1], 0)
        return x


class Head(nnx.Module):
    """Apart from the decoder, so that logits are computed only for the rows that need them."""

    def __init__(self, scope: Scope, spec: ModelSpec, embed: Embedding) -> None:
        self.norm = Norm(scope.enter("final_norm"), "", spec.final_norm)
        self.backend, self.rows = scope.backends.matmul, scope.backends.rows
        self.weight = (
            embed.weight
            if spec.tied_head
            else _vocabulary_scope(scope, "head").matrix("kernel", backend=self.backend)
        )
        self.scale, self.soft_cap = spec.logit_scale, spec.logit_soft_cap

    def __call__(self, hidden: jax.Array, num_rows: jax.Array) -> jax.Array:
        """[rows, this device's slice of the padded vocabulary] float32."""
        x = in_order(self.norm(hidden), self.weight)
        logits = self.backend.matmul(x, self.weight.get_value(), num_rows) * self.scale
        if not self.soft_cap:
            return logits
        return self.soft_cap * self.rows.apply("tanh", logits / self.soft_cap)


def _vocabulary_scope(scope: Scope, unit: str) -> Scope:
    """The error of the head's inputs goes straight into the logits."""
    return replace(scope.enter(unit), is_sensitive=True)
