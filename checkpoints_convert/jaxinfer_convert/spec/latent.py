"""Multi-head latent attention."""

from jaxinfer_convert.spec.attention import RopeSpec
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import Axis, Parameters, Spec, linear, nested, plain_axis


class LatentAttentionSpec(Spec, frozen=True, tag="latent_attention"):
    """Each head's key and value are projections of one latent vector for each token.

    A key ends in a rotated part, which all the heads share.
    """

    num_heads: int
    latent_dim: int
    key_dim: int  # without the rotated part
    value_dim: int
    scale: float
    rope: RopeSpec
    norm: NormSpec  # on the latent vectors
    query_rank: int = 0  # the size of the queries' own latent vector; 0 is none
    interleaved: bool = False  # rotation pairs neighbouring dimensions
    bias: bool = False  # in the projections to the latent vectors, and in the output's

    @property
    def row_size(self) -> int:
        """What is cached for a token."""
        return self.latent_dim + self.rope.dims

    def head_axis(self, width: int) -> Axis:
        return Axis("heads", self.num_heads, width, groups=1)

    def parameters(self, hidden: Axis) -> Parameters:
        latent, rank = plain_axis(self.latent_dim), self.query_rank
        queries = self.head_axis(self.key_dim + self.rope.dims)
        values = self.head_axis(self.value_dim)
        query: dict[str, Parameters | None] = {"attention/query": linear(hidden, queries)}
        if rank:
            query = {
                "attention/query_down": linear(hidden, plain_axis(rank), self.bias),
                "query_norm": self.norm.parameters(rank),
                "attention/query_up": linear(plain_axis(rank), queries),
            }
        return nested(
            {
                **query,
                "attention/down": linear(hidden, plain_axis(self.row_size), self.bias),
                "latent_norm": self.norm.parameters(self.latent_dim),
                "attention/key": linear(latent, self.head_axis(self.key_dim)),
                "attention/value": linear(latent, values),
                "attention/out": linear(values, hidden, self.bias),
            }
        )

    def longest_context(self, stated: int) -> int:
        return self.rope.longest_context(stated)

    def cost(self, context: float) -> tuple[float, float]:
        """The cached elements that one query reads, and its products with them."""
        return context * self.row_size, context * self.num_heads * (self.row_size + self.latent_dim)
