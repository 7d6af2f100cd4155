"""The parameters of Tunix's models as Hugging Face's tensors, with any LoRA merged in."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.errors import RequestError


class Matrix(NamedTuple):
    """A parameter that holds the weights of these Linears, which split its outputs equally."""

    modules: tuple[str, ...]
    inputs: tuple[int, ...] = (0,)  # the axes that its product sums over


_Q, _K, _V, _O = (f"self_attn.{letter}_proj" for letter in "qkvo")
_GATED_DELTA = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"
_LINEARS = (
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    *(f"linear_attn.{name}" for name in _GATED_DELTA),
)
# All of these tables are by the name inside a layer, or else inside the model.
_MATRICES = {
    **{f"{module}.kernel": Matrix((module,)) for module in _LINEARS},
    "attn.q_proj.w": Matrix((_Q,)),
    "attn.k_proj.w": Matrix((_K,)),
    "attn.v_proj.w": Matrix((_V,)),
    "attn.o_proj.w": Matrix((_O,), (0, 1)),
    "mlp.router.kernel": Matrix(("mlp.gate",)),
    "lm_head.w": Matrix(("lm_head",)),
    # Gemma's
    "attn.q_einsum.w": Matrix((_Q,), (1,)),
    "attn.k_einsum.w": Matrix((_K,), (1,)),
    "attn.kv_einsum.w": Matrix((_K, _V), (2,)),
    "attn.qkv_einsum.w": Matrix((_Q, _K, _V), (2,)),
    "attn.attn_vec_einsum.w": Matrix((_O,), (0, 1)),
    "embedder.per_layer_model_projection.w": Matrix(("per_layer_model_projection",)),
    "per_layer_input_gate.w": Matrix(("per_layer_input_gate",)),
    "per_layer_projection.w": Matrix(("per_layer_projection",)),
    "moe.router_logits": Matrix(("router.proj",)),
}
_RENAMED = {
    "embedder.input_embedding": "embed_tokens.weight",
    "final_norm.w": "norm.weight",
    "input_layernorm.w": "input_layernorm.weight",
    "post_attention_layernorm.w": "post_attention_layernorm.weight",
    **{f"attn.{letter}_bias": f"self_attn.{letter}_proj.bias" for letter in "qkv"},
    **{f"attn.{letter}_norm.w": f"self_attn.{letter}_norm.weight" for letter in "qk"},
    "linear_attn.dt_bias": "linear_attn.dt_bias",
    "linear_attn.A_log": "linear_attn.A_log",
    "linear_attn.norm.w": "linear_attn.norm.weight",
    # Gemma's
    "final_norm.scale": "norm.weight",
    "pre_attention_norm.scale": "input_layernorm.weight",
    "post_attn_norm.scale": "post_attention_layernorm.weight",
    "post_attention_norm.scale": "post_attention_layernorm.weight",
    "pre_ffw_norm.scale": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.scale": "post_feedforward_layernorm.weight",
    "attn._query_norm.scale": "self_attn.q_norm.weight",
    "attn._key_norm.scale": "self_attn.k_norm.weight",
    "skip_scale": "layer_scalar",
    "embedder.per_layer_projection_norm.scale": "per_layer_projection_norm.weight",
    "post_per_layer_input_norm.scale": "post_per_layer_input_norm.weight",
    "dense_post_ffw_norm.scale": "post_feedforward_layernorm_1.weight",
    "moe_pre_ffw_norm.scale": "pre_feedforward_layernorm_2.weight",
    "moe_post_ffw_norm.scale": "post_feedforward_layernorm_2.weight",
    "moe.per_expert_scale": "router.per_expert_scale",
    "moe.router_scale": "router.scale",
}
# Stacks of experts that are laid out as our checkpoint's kernels.
_EXPERTS = {
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "down",
    "moe.linear": "down",
}
_TOWERS = r"(vision|audio)_encoder\..*|embedder\.(mm|audio)_.*"  # a rollout has only text
_LORA = "_lora_a", "_lora_b"  # as qwix names them, after the parameter


def tensors(params: Mapping[str, jax.Array], lora_alpha: float | None) -> dict[str, jax.Array]:
    """From parameters by their dotted names. The work stays on their devices."""
    found: dict[str, jax.Array] = {}
    for name, array in params.items():
        if name.endswith(_LORA) or re.fullmatch(_TOWERS, name):
            continue
        layer, own = re.fullmatch(r"(layers\.\d+\.|)(.*)", name).groups()  # type: ignore[union-attr]
        prefix = "" if own == "lm_head.w" else f"model.{layer}"
        adapter = [params[name + end] for end in _LORA if name + end in params]
        if adapter and (own not in _MATRICES or lora_alpha is None):
            cure = "Give TunixRollout its lora_alpha" if own in _MATRICES else "Adapt only Linears"
            raise RequestError(f"The LoRA on {name} cannot be merged. {cure}.", "weights")
        if matrix := _MATRICES.get(own):
            weights = _linear_weights(array, adapter, lora_alpha, matrix)
            names = (f"{prefix}{module}.weight" for module in matrix.modules)
            found |= dict(zip(names, weights, strict=True))
        elif own in _RENAMED:
            found[prefix + _RENAMED[own]] = array
        elif own in _EXPERTS:
            found[f"{layer}experts.{_EXPERTS[own]}.kernel"] = array
        elif own == "moe.gating_einsum":  # [experts, 2, out, in]
            found[f"{prefix}experts.gate_up_proj"] = array.reshape(len(array), -1, array.shape[-1])
        elif own == "embedder.per_layer_input_embedding":
            found["model.embed_tokens_per_layer.weight"] = array.reshape(len(array), -1)
        elif own == "linear_attn.conv1d.kernel":
            found[f"{prefix}linear_attn.conv1d.weight"] = array.T
        else:
            raise RequestError(
                f"{name} is no parameter of Tunix's Llama, Qwen or Gemma. For another model, "
                "give TunixRollout a to_weights function.",
                "weights",
            )
    return found


@partial(jax.jit, static_argnums=(2, 3))
def _linear_weights(
    array: jax.Array, adapter: list[jax.Array], alpha: float | None, matrix: Matrix
) -> list[jax.Array]:
    """Each [out, in]."""
    inputs = math.prod(array.shape[axis] for axis in matrix.inputs)
    kernel = jnp.moveaxis(array, matrix.inputs, range(len(matrix.inputs))).reshape(inputs, -1)
    if adapter and alpha is not None:
        down, up = (half.astype(jnp.float32) for half in adapter)
        rank = down.shape[-1]
        delta = jnp.dot(down.reshape(-1, rank), up.reshape(rank, -1), precision="highest")
        kernel = (kernel + delta * (alpha / rank)).astype(array.dtype)
    return jnp.split(kernel.T, len(matrix.modules))
