"""The tensors that hold a packed weight in each layout, and the way from them to Blocks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxinfer_convert.blocks import Blocks, unpack_bits
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.packed.scheme import Scheme
from jaxinfer_convert.packed.settings import CURE
from jaxinfer_convert.source import DTYPES, EXPONENTS, FP8, StoredTensor
from jaxinfer_convert.spec import Shape

_FLOATS = "F16", "BF16", "F32"
_WORDS = ("I32",)
_INDICES = "I32", "I64"
_DTYPES = DTYPES | {"U8": "u1", "F8_E8M0": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8"}
_ONE: list[Shape] = [(), (1,), (1, 1)]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight neighbouring outputs

Parts = Mapping[str, StoredTensor]  # by role


class Part(NamedTuple):
    name: str  # after the module's
    dtypes: tuple[str, ...]
    shapes: list[Shape]
    is_optional: bool = False


def parts_of(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Part]:
    """By role, with the codes first."""
    layout, groups = scheme.layout, -(-inputs // (scheme.group or inputs))

    def words(count: int) -> int:
        return -(-count * scheme.bits // 32)

    if layout == "awq" or "gptq" in layout:
        shape = (inputs, words(outputs)) if layout == "awq" else (words(inputs), outputs)
        return {
            "codes": Part("qweight", _WORDS, [shape]),
            "scale": Part("scales", _FLOATS, [(groups, outputs)]),
            "zero": Part("qzeros", _WORDS, [(groups, words(outputs))]),
            "groups": Part("g_idx", _INDICES, [(inputs,)], not scheme.reordered),
        }
    codes = "weight_packed" if "pack" in layout else "weight"
    if scheme.is_float:
        is_mx = "mx" in layout.lower()
        parts = {
            "codes": Part(codes, ("U8",), [(outputs, inputs // 2)]),
            "scale": Part("weight_scale", EXPONENTS if is_mx else (FP8,), [(outputs, groups)]),
        }
        whole = "weight_scale_2" if layout == "NVFP4" else "weight_global_scale"
        return parts if is_mx else parts | {"global": Part(whole, _FLOATS, _ONE)}
    by_group = [(outputs, groups), *(_ONE if groups == 1 else ())]
    zeros = [(words(outputs), groups), *by_group]
    return {
        "codes": Part(codes, _WORDS, [(outputs, words(inputs))])
        if "pack" in layout
        else Part(codes, ("I8",), [(outputs, inputs)]),
        "scale": Part("weight_scale", _FLOATS, by_group),
        "zero": Part("weight_zero_point", ("I32", "I8"), zeros, not scheme.has_zeros),
        "groups": Part("weight_g_idx", _INDICES, [(inputs,)], not scheme.reordered),
        "shape": Part("weight_shape", _INDICES, [(2,)], True),
    }


def read(part: StoredTensor) -> np.ndarray:
    shape = part.whole or part.shape
    return np.asarray(
        part.cut(np.memmap(part.file, _DTYPES[part.stored_dtype], "r", part.offset, shape))
    )


def read_order(scheme: Scheme, parts: Parts) -> np.ndarray | None:
    """The inputs, sorted by group. None if they are so already."""
    if "groups" not in parts:
        return None
    groups = read(parts["groups"])
    usual = np.arange(len(groups)) // (scheme.group or len(groups))
    if np.array_equal(groups, usual) or ((groups == -1).all() and not scheme.reordered):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], usual):
        raise _refusal(parts["groups"], "does not fill each group with `group_size` inputs")
    return order


def unpack(scheme: Scheme, parts: Parts, outputs: int, inputs: int) -> Blocks:
    """With the inputs in the model's order."""
    if scheme.is_float:
        return _fp4(scheme, parts, outputs)
    layout: Callable[..., Any] = _compressed if "quantized" in scheme.layout else _inputs_first
    codes, scale, zero = layout(scheme, parts, outputs, inputs)
    if not scheme.has_zeros and zero is not None and (zero != 2**scheme.bits // 2).any():
        raise _refusal(parts["zero"], "is off centre, though the config says symmetric")
    return Blocks(codes, scale, zero if scheme.has_zeros else None)


def _fields(words: np.ndarray, bits: int, count: int | None = None) -> np.ndarray:
    """The first `count` along the last axis. The first of a word is in its lowest bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return (packed if bits == 8 else unpack_bits(packed, bits))[:, :count]


def _inputs_first(scheme: Scheme, parts: Parts, outputs: int, inputs: int) -> tuple[Any, ...]:
    """AWQ and GPTQ."""
    codes, scale, zero = (read(parts[role]) for role in ("codes", "scale", "zero"))
    if scheme.layout == "awq":
        columns = np.arange(outputs)
        places = columns // 8 * 8 + np.take(_AWQ_PLACES, columns % 8)
        return _fields(codes, 4).T[places], scale.T, _fields(zero, 4).T[places]
    # GPTQ's first version stores each zero less 1. For a zero of 0, GPTQModel borrows from the
    # next field, and AutoGPTQ overwrites the rest of the word.
    largest = 2**scheme.bits - 1
    if scheme.layout == "autogptq" and (_fields(zero, scheme.bits) == largest).any():
        raise _refusal(parts["zero"], "has a zero point of 0, which AutoGPTQ stores wrongly")
    if scheme.layout != "gptq_v2":
        zero = zero.view(np.uint32) + np.uint32(0xFFFFFFFF // largest)
    return _fields(codes.T, scheme.bits, inputs), scale.T, _fields(zero, scheme.bits, outputs).T


def _compressed(scheme: Scheme, parts: Parts, outputs: int, inputs: int) -> tuple[Any, ...]:
    """compressed-tensors' integers are signed, unless they are packed."""
    if "shape" in parts and read(parts["shape"]).tolist() != [outputs, inputs]:
        raise _refusal(parts["shape"], f"is not the {(outputs, inputs)} that config.json implies")
    shape = outputs, -(-inputs // (scheme.group or inputs))

    def unsigned(part: StoredTensor) -> np.ndarray:
        values = read(part).view(np.uint8) + np.uint8(2**scheme.bits // 2)
        if values.max() >= 2**scheme.bits:
            raise _refusal(part, f"has values that need more than {scheme.bits} bits")
        return values

    codes, zero = parts["codes"], parts.get("zero")
    zeros = None
    if zero:
        is_packed = zero.stored_dtype == "I32"
        fitting = [(-(-outputs * scheme.bits // 32), shape[1])] if is_packed else [shape, *_ONE]
        if zero.shape not in fitting:
            raise _refusal(zero, f"has the shape {zero.shape}, which does not fit its type")
        zeros = _fields(read(zero).T, scheme.bits, outputs).T if is_packed else unsigned(zero)
    return (
        unsigned(codes)
        if codes.stored_dtype == "I8"
        else _fields(read(codes), scheme.bits, inputs),
        np.broadcast_to(read(parts["scale"]), shape),
        None if zeros is None else np.broadcast_to(zeros, shape),
    )


def _fp4(scheme: Scheme, parts: Parts, outputs: int) -> Blocks:
    """bfloat16 holds every E4M3 and E8M0 value."""
    codes, scale = unpack_bits(read(parts["codes"]), 4), read(parts["scale"])
    if "global" not in parts:
        return Blocks(codes, scale.view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16))
    whole = np.float32(read(parts["global"]).item())
    if scheme.layout != "NVFP4":  # compressed-tensors divides by it
        if not whole:
            raise _refusal(parts["global"], "is 0")
        whole = np.reciprocal(whole)
    super_scale = np.broadcast_to(whole, (outputs, 1))
    return Blocks(codes, scale.astype(ml_dtypes.bfloat16), super_scale=super_scale)


def _refusal(part: StoredTensor, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{part.file}: {part.name} {problem}. Check that the `quantization_config` belongs to "
        f"these weights, or {CURE}."
    )
