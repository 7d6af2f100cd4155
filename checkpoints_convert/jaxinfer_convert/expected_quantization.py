"""Which matrices a config says are quantized, for when no tensor is at hand."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.packed.modules import Modules, left_out
from jaxinfer_convert.packed.settings import Packing
from jaxinfer_convert.quantization import PublishedFp8, is_mxfp4
from jaxinfer_convert.spec import MXFP4_BLOCK, ModelSpec, QuantizationSpec


def with_expected_quantization(config: Config, family: Family, spec: ModelSpec) -> ModelSpec:
    """From the config alone. In a conversion, the tensors decide."""
    fp8, packing, parameters = PublishedFp8.of(config), Packing.of(config), spec.text_parameters()
    if not (fp8 or packing or is_mxfp4(config)):
        return spec
    origins = family.origins(spec)
    modules = {
        path: origins[path].names[0].removesuffix(".weight")
        for path in spec.quantizable_paths()
        if path.startswith("layers/") or (packing and path.endswith("/kernel"))
    }
    if packing:
        scheme_of = packing.finder(family.usual_name)
        schemes = {path: s for path, module in modules.items() if (s := scheme_of(module))}
        paths = tuple(path for path, scheme in schemes.items() if scheme.layout == "fp8")
        blocks = {
            path: scheme.format(parameters[path].outputs_first[-1].size)
            for path, scheme in schemes.items()
            if scheme.layout != "fp8"
        }
        spec = replace(spec, blocks=blocks)
    else:
        unquantized = Modules(left_out(config.section("quantization_config")), family.usual_name)
        paths = tuple(
            path
            for path, module in modules.items()
            if (fp8 or parameters[path].num_experts) and module not in unquantized
        )
    if not paths:
        return spec
    if fp8:
        return replace(spec, quantization=QuantizationSpec("fp8", paths, *fp8.block[1:]))
    return replace(spec, quantization=QuantizationSpec("mxfp4", paths, MXFP4_BLOCK))
