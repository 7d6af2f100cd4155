"""From a `quantization_config` to the schemes of modules. What is not read is refused by name."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from jaxinfer_convert.config import Config
from jaxinfer_convert.packed.modules import Modules, checked, left_out, listed
from jaxinfer_convert.packed.scheme import Layout, Scheme
from jaxinfer_convert.spec import MXFP4_BLOCK, SMALLEST_BLOCK

_MODELOPT_FP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
# Their activations are served in more bits than these names say.
_MODELOPT_FP4: dict[str, Layout] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), "NVFP4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "MXFP4"),
}
_FP8 = Scheme("fp8", 8)
_ALL, _HEAD = ["*"], ["lm_head"]
CURE = "use the model's unquantized weights, with --quantization int4 if memory is short"

# The first whose list has a module gives its scheme. None leaves it unquantized.
Rules = list[tuple[list[str], Scheme | None]]


class Packing(NamedTuple):
    """A config with some packed modules. Others may be FP8."""

    rules: Rules
    fp8_block: tuple[int, ...] = ()  # outputs and inputs

    @classmethod
    def of(cls, config: Config) -> "Packing | None":
        section = config.section("quantization_config")
        method = str(section.get("quant_method")).lower()
        if method == "awq":
            packing = cls(_awq(section))
        elif method == "gptq":
            packing = cls(_gptq(section))
        elif section.get("quant_algo"):
            packing = cls(_modelopt(section))
        elif method == "compressed-tensors":
            packing = _compressed_tensors(section, config)
        else:
            return None
        rules = [(left_out(section), None), *packing.rules]
        return packing._replace(rules=rules) if packing.schemes else None

    @property
    def schemes(self) -> list[Scheme]:
        """The packed ones."""
        return list(dict.fromkeys(s for _, s in self.rules if s and s != _FP8))

    @property
    def has_fp8(self) -> bool:
        return any(scheme == _FP8 for _, scheme in self.rules)

    def finder(self, usual_name: Callable[[str], str]) -> Callable[[str], Scheme | None]:
        """From the name of a linear module to its scheme."""
        rules = [(Modules(entries, usual_name), scheme) for entries, scheme in self.rules]
        return lambda module: next((scheme for names, scheme in rules if module in names), None)


def _awq(section: Config) -> Rules:
    for key in ("version", "format", "checkpoint_format"):
        if str(section.get(key, "gemm")).lower() != "gemm":
            _refuse(section, key, "AWQ in any layout but GEMM")
    if section.get("backend") == "llm-awq":
        _refuse(section, "backend", "llm-awq's layout of AWQ")

    def scheme(own: Config) -> Scheme:
        # Even symmetric weights have zeros in this layout.
        return Scheme("awq", _bits(own, "bits", "AWQ", 4), _group(own, 128), True, "float16")

    return _with_overrides(section, scheme)


def _gptq(section: Config) -> Rules:
    formats = {key: section.get(key) for key in ("checkpoint_format", "format")}
    for key, name in formats.items():
        if name not in (None, "gptq", "gptq_v2"):
            _refuse(section, key, f"GPTQ in the {name} layout")
    if {"gptq", "gptq_v2"} <= set(formats.values()):
        section.refuse("format", "it must agree with `checkpoint_format`")
    if section.get("is_marlin_format"):
        _refuse(section, "is_marlin_format", "GPTQ in the marlin layout")
    writers = str(section.section("meta").get("quantizer"))
    is_gptqmodel = re.search(r"gptqmodel:(?!0\.[0-8]\.)", writers)
    layout: Layout = "gptq" if is_gptqmodel else "autogptq"
    layout = "gptq_v2" if "gptq_v2" in formats.values() else layout

    def scheme(own: Config) -> Scheme:
        bits, is_symmetric = _bits(own, "bits", "GPTQ", 4, 8), own.flag("sym", False)
        reordered = own.flag("desc_act", False) and not own.flag("static_groups", False)
        return Scheme(layout, bits, _group(own, -1), not is_symmetric, "float16", reordered)

    return _with_overrides(section, scheme)


def _with_overrides(section: Config, scheme: Callable[[Config], Scheme]) -> Rules:
    """GPTQModel's `dynamic` maps patterns to settings, or with `-:` to none."""

    def read(own: Config) -> Scheme:
        if own.get("pack_dtype", "int32") not in ("int32", "torch.int32"):
            _refuse(own, "pack_dtype", "codes that are packed in anything but int32")
        for key, what in {"adapter": "weights with an adapter", "rotation": "rotations"}.items():
            if own.get(key):
                _refuse(own, key, what)
        return scheme(own)

    usual, dynamic = read(section), section.section("dynamic")
    rules: Rules = [] if section.flag("lm_head", False) else [(_HEAD, None)]
    for pattern in dynamic.names():
        entry = checked(section, "dynamic", f"re:{re.sub('^[-+]:', '', pattern)}")
        if pattern.startswith("-:"):
            rules.append(([entry], None))
        else:
            own = dynamic.section(pattern)
            values = {key: own.get(key) for key in own.names() if own.get(key) is not None}
            rules.append(([entry], read(section.with_values(**values))))
    return [*rules, (_ALL, usual)]


def _modelopt(section: Config) -> Rules:
    def scheme(own: Config) -> Scheme:
        if (name := str(own.get("quant_algo"))) in _MODELOPT_FP8:
            return _FP8
        if not (layout := _MODELOPT_FP4.get(name.upper())):
            _refuse(own, "quant_algo", f"ModelOpt's {name}")
        return Scheme(layout, 4, _group(own, 16 if layout == "NVFP4" else MXFP4_BLOCK))

    if section.get("quant_algo") != "MIXED_PRECISION":
        return [(_ALL, scheme(section))]
    layers, modules = section.section("quantized_layers"), defaultdict(list)
    if not layers.names():
        section.refuse("quantized_layers", "MIXED_PRECISION needs it to give each module's format")
    for module in layers.names():
        modules[scheme(layers.section(module))].append(checked(section, "quantized_layers", module))
    return [(names, own) for own, names in modules.items()]


def _compressed_tensors(section: Config, config: Config) -> Packing:
    if section.get("transform_config"):
        _refuse(section, "transform_config", "rotations")
    if (sparsity := section.section("sparsity_config")).get("format", "dense") != "dense":
        _refuse(sparsity, "format", "sparse layouts")
    dtype = config.get("dtype", config.get("torch_dtype"))
    dtype = dtype if dtype in ("float16", "float32") else "bfloat16"
    groups = section.section("config_groups")
    named: Rules = []
    by_type: Rules = []  # a module's name counts for more than its type
    fp8_blocks = set()
    for group in map(groups.section, groups.names()):
        if not (weights := group.section("weights")).names():
            continue  # it has only activations or the KV cache
        if (weights.get("type"), weights.get("num_bits")) == ("float", 8):
            if weights.get("group_size"):
                _refuse(weights, "group_size", "FP8 in groups, such as MXFP8")
            key, scheme = "block_structure", _FP8
            fp8_blocks.add(tuple(map(int, weights.numbers(key, 2))) if weights.get(key) else ())
        else:
            scheme = _compressed_scheme(weights, group if group.get("format") else section, dtype)
        targets = listed(group, "targets")
        named.append((targets, scheme))
        by_type += [(_ALL, scheme)] if "Linear" in targets else []
    packing = Packing(named + by_type, max(fp8_blocks, default=()))
    if packing.schemes and (len(fp8_blocks) > 1 or 0 in packing.fp8_block):
        _refuse(section, "config_groups", "FP8 with these blocks")
    return packing


def _compressed_scheme(weights: Config, stated: Config, dtype: str) -> Scheme:
    """`stated` has the `format`."""
    layout: Any = stated.get("format")
    strategy = weights.get("strategy")
    if strategy not in (None, "tensor", "channel", "group", "tensor_group"):
        _refuse(weights, "strategy", f"integers or FP4 with a scale for each {strategy}")
    group, is_symmetric = _group(weights, -1), weights.flag("symmetric", True)
    if weights.get("type") == "float":
        _bits(weights, "num_bits", "floats", 4)
        if layout not in ("nvfp4-pack-quantized", "mxfp4-pack-quantized"):
            _refuse(stated, "format", f"FP4 as {layout}")
        if not is_symmetric:
            _refuse(weights, "symmetric", "FP4 with zero points")
        return Scheme(layout, 4, group)
    if weights.get("type", "int") != "int":
        _refuse(weights, "type", f"weights of the type {weights.get('type')}")
    bits = _bits(weights, "num_bits", "integers", 4, 8)
    layout = "int-quantized" if layout == "naive-quantized" else layout
    if layout not in ("pack-quantized", "int-quantized"):
        _refuse(stated, "format", f"int{bits} as {layout}")
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(layout, bits, group, not is_symmetric, dtype, reordered)


def _bits(section: Config, key: str, what: str, *known: int) -> int:
    if (bits := section.count(key, 4)) not in known:
        _refuse(section, key, f"{what} of {bits} bits")
    return bits


def _group(section: Config, default: int) -> int:
    if section.get("group_size", default) == -1:
        return 0
    if (group := section.count("group_size", default)) % SMALLEST_BLOCK:
        _refuse(section, "group_size", f"groups that are no multiple of {SMALLEST_BLOCK}")
    return group


def _refuse(section: Config, key: str, what: str) -> NoReturn:
    section.refuse(key, f"jaxinfer does not read {what}, so {CURE}")
