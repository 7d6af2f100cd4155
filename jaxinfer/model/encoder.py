"""An encoder's inputs. Its layers are the decoder's, with attention that is not causal."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.layers import Norm
from jaxinfer.model.params import Scope
from jaxinfer.scheduling.plan import StepInputs
from jaxinfer_convert.spec import EncoderSpec


class EncoderInputs(nnx.Module):
    def __init__(self, scope: Scope, spec: EncoderSpec) -> None:
        self.spec = spec
        self.token_types = scope.enter("token_types").array("embedding")
        self.norm = Norm(scope.enter("embed_norm"), "", spec.norm)

    def __call__(self, words: jax.Array, positions: jax.Array, inputs: StepInputs) -> jax.Array:
        """`words` has the tokens' embeddings, and `positions` is the table of theirs."""
        types = self.token_types[...][inputs.token_types]
        return self.norm(words + types + positions[self._positions(inputs)])

    def _positions(self, inputs: StepInputs) -> jax.Array:
        if (padding_id := self.spec.padding_id) is None:
            return inputs.positions
        # A text may spell out the padding token, which is then not counted.
        is_padding = inputs.token_ids == padding_id
        before = jnp.cumsum(is_padding) - is_padding
        skipped = before - before[jnp.arange(len(before)) - inputs.positions]
        return jnp.where(is_padding, padding_id, padding_id + 1 + inputs.positions - skipped)
