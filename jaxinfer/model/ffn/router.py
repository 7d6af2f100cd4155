"""Which experts take a token, and with what weights. Every device works out the same answer."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.layers import Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer_convert.spec import ExpertsSpec


class Router(nnx.Module):
    def __init__(self, scope: Scope, experts: ExpertsSpec) -> None:
        spec = self.spec = experts.router
        self.active, self.renormalized = experts.active, experts.renormalized
        self.rows = scope.backends.rows
        self.norm = Norm(scope, "router/norm", spec.norm)
        self.project = Linear(scope, "router", bias=spec.bias)
        self.selection_bias = scope.array("router/selection_bias") if spec.selection_bias else None
        self.expert_scales = scope.array("router/expert_scales") if spec.expert_scales else None

    def __call__(self, x: jax.Array, num_tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The weights and the experts, both [tokens, active]."""
        spec = self.spec
        scores = self._scores(self.project(self.norm(x), num_tokens) * spec.logit_scale)
        ranked = scores if self.selection_bias is None else scores + self.selection_bias[...]
        if spec.active_groups < spec.groups:
            ranked = _in_best_groups(ranked, spec.groups, spec.active_groups)
        shares, picked = jax.lax.top_k(ranked, self.active)
        if self.selection_bias is not None:
            shares = jnp.take_along_axis(scores, picked, -1)
        if self.renormalized:
            shares /= self.rows.sums(shares) + spec.eps
        if self.expert_scales is not None:
            shares *= self.expert_scales[...][picked]
        return shares * spec.scale, picked

    def _scores(self, logits: jax.Array) -> jax.Array:
        if self.spec.scores == "sigmoid":
            return self.rows.apply("sigmoid", logits)
        weights = self.rows.apply("exp", logits - logits.max(-1, keepdims=True))
        return weights / self.rows.sums(weights)


def _in_best_groups(scores: jax.Array, groups: int, active: int) -> jax.Array:
    """The other groups' scores become -inf. These few comparisons are cheaper than two sorts."""
    grouped = scores.reshape(len(scores), groups, -1)
    is_best = jnp.arange(grouped.shape[-1]) == grouped.argmax(-1, keepdims=True)
    sums = grouped.max(-1) + jnp.where(is_best, -jnp.inf, grouped).max(-1)
    own, other = sums[:, :, None], sums[:, None, :]
    is_ahead = (other > own) | ((other == own) & jnp.tri(groups, k=-1, dtype=bool))
    is_kept = is_ahead.sum(-1, keepdims=True) < active
    return jnp.where(is_kept, grouped, -jnp.inf).reshape(scores.shape)
