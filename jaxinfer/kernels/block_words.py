"""Every block format as the GPU's and the TPU's kernels read it: bit fields of 32-bit words.

The inputs are cut into stages, and a stage into pieces. A word has one input of each piece, so a
shift and a mask yield a whole piece, and each output has one scale in it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.weight import pad_to
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import SMALLEST_BLOCK, BlockFormat

PIECE = SMALLEST_BLOCK  # inputs
PIECES = 8
STAGE = PIECES * PIECE  # inputs
FLOAT = np.dtype(np.float32)


class Words(NamedTuple):
    low: Any  # [stages, outputs, PIECE] uint32: 4 bits of each code
    high: Any  # the same, of any other bits, in the unsigned type that PIECES of them fill
    factors: Any  # [rows, outputs] uint32: the blocks' records, and then the super-blocks'


class _Field(NamedTuple):
    part: str  # of Blocks
    index: int  # type: ignore[assignment]  # among a record's spans
    dtype: np.dtype
    bit: int  # the first, in the record


@dataclass(frozen=True)
class _Records:
    """The factors of blocks, or of super-blocks. A record is all that one stage needs of them."""

    block: int  # inputs that share a factor, as stored
    inputs: int
    dtypes: dict[str, str]  # by part, the widest first so that no field straddles two words

    @property
    def span(self) -> int:
        """Inputs that share a field. A block that would end inside a stage is cut up."""
        if self.block >= self.inputs:
            return -(-self.inputs // STAGE) * STAGE
        return math.gcd(self.block, STAGE) if self.block % STAGE else self.block

    @property
    def stages(self) -> int:
        """That share a record."""
        return -(-self.span // STAGE)

    @property
    def count(self) -> int:
        return -(-self.inputs // (self.stages * STAGE))

    @property
    def spans(self) -> int:
        """In a record."""
        return -(-STAGE // self.span)

    @property
    def fields(self) -> list[_Field]:
        fields, bit = [], 0
        for part, name in self.dtypes.items():
            for index in range(self.spans):
                fields.append(_Field(part, index, jnp.dtype(name), bit))
                bit += 8 * jnp.dtype(name).itemsize
        return fields

    @property
    def words(self) -> int:
        """In a record."""
        return self.fields[-1].bit // 32 + 1

    def pack(self, blocks: Blocks) -> jax.Array:
        """[records x words, outputs]."""
        words = [jnp.zeros((self.count, len(blocks.codes)), np.uint32)] * self.words
        for part, index, dtype, bit in self.fields:
            bits = jax.lax.bitcast_convert_type(getattr(blocks, part).T, f"u{dtype.itemsize}")
            bits = jnp.repeat(bits, -(-self.block // self.span), axis=0)[: self.count * self.spans]
            bits = pad_to(bits, (self.count * self.spans, bits.shape[1]))[index :: self.spans]
            if dtype == np.int8:  # so that it reads as unsigned, 128 too high
                bits ^= 128
            words[bit // 32] |= bits.astype(np.uint32) << bit % 32
        return jnp.stack(words, 1).reshape(-1, len(blocks.codes))


@dataclass(frozen=True)
class Layout:
    fmt: BlockFormat
    inputs: int

    @property
    def stages(self) -> int:
        return -(-self.inputs // STAGE)

    @property
    def high_dtype(self) -> np.dtype | None:
        return np.dtype(f"u{self.fmt.bits - 4}") if self.fmt.bits > 4 else None

    @property
    def num_factor_rows(self) -> int:
        return sum(level.count * level.words for level in self._levels)

    def pack(self, blocks: Blocks, multiple: int) -> Words:
        """The outputs are padded to a `multiple`."""
        outputs = -(-len(blocks.codes) // multiple) * multiple
        codes = pad_to(blocks.codes, (outputs, self.stages * STAGE))
        pieces = jnp.unstack(codes.reshape(outputs, -1, PIECES, PIECE).swapaxes(0, 1), axis=2)
        factors = jnp.concatenate([level.pack(blocks) for level in self._levels])
        high = self.high_dtype
        return Words(
            low=mxfp4.to_words([piece & 15 for piece in pieces], np.uint32),
            high=None
            if high is None
            else mxfp4.to_words([piece >> 4 for piece in pieces], high.type),
            factors=pad_to(factors, (len(factors), outputs)),
        )

    def factor_rows(self, stage: jax.Array) -> list[jax.Array]:
        """Those that a stage needs."""
        rows, start = [], 0
        for level in self._levels:
            record = jax.lax.div(stage, np.int32(level.stages)) if level.stages > 1 else stage
            rows += [record * level.words + (start + word) for word in range(level.words)]
            start += level.count * level.words
        return rows

    def widen(
        self,
        low: jax.Array,
        high: jax.Array | None,
        factors: Sequence[jax.Array],
        spread: Callable[[jax.Array], jax.Array],
        has_float16: bool,
    ) -> list[jax.Array]:
        """A stage's pieces in float32, by the arithmetic of `Blocks.decode`.

        All the arrays are uint32. `factors` are the `factor_rows`, and `spread` gives one of those
        the shape of `low`.
        """
        fmt, pieces = self.fmt, []
        for piece, own in enumerate(self._by_piece(factors, has_float16)):
            if fmt.is_float:
                scale = jax.lax.bitcast_convert_type(own["scale"] * (1 / mxfp4.GAIN), np.uint32)
                pieces.append(mxfp4.decode(low, piece, spread(scale), FLOAT))
                continue
            bits, at = _field(low, 4 * piece, 4)
            if high is not None:
                width = fmt.bits - 4
                distance = at + 4 - width * piece
                moved = high << distance if distance >= 0 else high >> -distance
                bits |= moved & np.uint32(2**width - 1 << at + 4)
            codes, bias = _biased(bits, at)
            if fmt.offset == "zero":
                codes -= spread(own["zero"] + bias)
            else:
                codes -= bias + (2**fmt.bits // 2 if fmt.offset == "middle" else 0)
            weights = codes * spread(own["scale"])
            pieces.append(weights - spread(own["min"]) if fmt.offset == "min" else weights)
        return pieces

    def decode(self, words: Words, has_float16: bool) -> jax.Array:
        """[outputs, inputs] float32, in plain XLA."""
        factors = [words.factors[rows] for rows in self.factor_rows(jnp.arange(self.stages))]
        high = None if words.high is None else words.high.astype(np.uint32)
        pieces = self.widen(words.low, high, factors, lambda row: row[..., None], has_float16)
        return jax.lax.collapse(jnp.concatenate(pieces, -1).swapaxes(0, 1), 1)[:, : self.inputs]

    @property
    def _levels(self) -> list[_Records]:
        fmt = self.fmt
        parts = ("scale", "min") if fmt.offset == "min" else ("scale",)
        dtypes: dict[str, str] = dict.fromkeys(parts, fmt.scale_dtype)
        if fmt.offset == "zero":
            dtypes["zero"] = "uint8"
        levels = [_Records(fmt.block, self.inputs, dtypes)]
        if fmt.super_block:
            dtypes = {f"super_{part}": "float32" for part in parts}
            levels.append(_Records(fmt.super_block, self.inputs, dtypes))
        return levels

    def _by_piece(
        self, factors: Sequence[jax.Array], has_float16: bool
    ) -> list[dict[str, jax.Array]]:
        """Each piece's scale, zero and min in float32, times those of its super-block."""
        pieces: list[dict[str, jax.Array]] = [{} for _ in range(PIECES)]
        for level in self._levels:
            words, factors = factors[: level.words], factors[level.words :]
            run = PIECES // level.spans
            for part, index, dtype, bit in level.fields:
                value = _number(words[bit // 32], bit % 32, dtype, has_float16)
                name = part.removeprefix("super_")
                for own in pieces[index * run : (index + 1) * run]:
                    own[name] = own[name] * value if name in own else value
        return pieces


def _field(words: jax.Array, bit: int, width: int) -> tuple[jax.Array, int]:
    """A field alone, and its first bit, which is low enough for a float32's mantissa."""
    if bit >= 16:  # one shift serves all the fields of the upper half
        words, bit = words >> 16, bit - 16
    return words & np.uint32(2**width - 1 << bit), bit


def _biased(bits: jax.Array, at: int) -> tuple[jax.Array, float]:
    """A field plus a bias as a float32, and the bias. A GPU converts integers far more slowly."""
    bias = np.float32(2 ** (23 - at))  # whose mantissa counts ones from bit `at`
    return jax.lax.bitcast_convert_type(bits | bias.view(np.uint32), FLOAT), float(bias)


def _number(words: jax.Array, bit: int, dtype: np.dtype, has_float16: bool) -> jax.Array:
    """A field of this type, as a float32."""
    if dtype.itemsize == 1:
        value, bias = _biased(*_field(words, bit, 8))
        return value - (bias + (128 if dtype == np.int8 else 0))
    if dtype == np.float16 and has_float16:
        return jax.lax.bitcast_convert_type((words >> bit).astype(np.uint16), dtype).astype(FLOAT)
    if dtype.itemsize == 2:
        words = words & np.uint32(0xFFFF0000) if bit else words << 16
    if dtype == np.float16:
        words = _float16_to_float32(words)
    return jax.lax.bitcast_convert_type(words, FLOAT)


def _float16_to_float32(upper_halves: jax.Array) -> jax.Array:
    """From bits to bits, exactly. No step is subnormal, which a TPU would flush to 0."""
    bits = (upper_halves & np.uint32(0x7FFF0000)) >> 3
    size = jax.lax.bitcast_convert_type(bits + np.uint32(127 - 15 << 23), FLOAT)
    # That gave a subnormal float16 a leading one, and the exponent below its own.
    size = jnp.minimum(size, 2 * size - 2.0**-14)
    size = jnp.where(size < 2.0**16, size, jnp.nan)
    return jax.lax.bitcast_convert_type(size, np.uint32) | upper_halves & np.uint32(1 << 31)
