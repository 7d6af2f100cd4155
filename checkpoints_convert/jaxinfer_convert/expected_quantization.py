"""Which matrices a config says are quantized, for when no tensor is at hand."""

import re
from collections.abc import Callable

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.quantization import PublishedFp8, is_mxfp4
from jaxinfer_convert.spec import MXFP4_BLOCK, ModelSpec, QuantizationSpec

# As transformers, vLLM, compressed-tensors and ModelOpt name that list.
_LEFT_OUT = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"


def expected_quantization(
    config: Config, family: Family, spec: ModelSpec
) -> QuantizationSpec | None:
    """From the config alone. In a conversion, the tensors decide."""
    fp8, parameters = PublishedFp8.of(config), spec.text_parameters()
    if not (fp8 or is_mxfp4(config)):
        return None
    is_left_out = _matcher(config.section("quantization_config"), family.usual_name)
    origins = family.origins(spec)
    paths = tuple(
        path
        for path in spec.quantizable_paths()
        if path.startswith("layers/")
        and (fp8 or parameters[path].num_experts)
        and not is_left_out(origins[path].names[0].removesuffix(".weight"))
    )
    if not paths:
        return None
    if fp8:
        return QuantizationSpec("fp8", paths, *fp8.block[1:])
    return QuantizationSpec("mxfp4", paths, MXFP4_BLOCK)


def _matcher(section: Config, usual_name: Callable[[str], str]) -> Callable[[str], object]:
    """An entry is `re:` and a pattern, or some whole parts of a module's name, with * for any."""
    patterns = []
    for key in _LEFT_OUT:
        entries = section.get(key, [])
        if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
            section.refuse(key, "it must be a list of modules")
        for entry in entries:
            if entry.startswith("re:"):
                pattern = entry.removeprefix("re:")
            else:
                names = {entry, usual_name(f"{entry}.").removesuffix(".")}
                either = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
                pattern = rf"(.*\.)?({either})(\.|$)"
            try:
                patterns.append(re.compile(pattern))
            except re.error as error:
                section.refuse(key, f"{entry} is no regular expression ({error})")
    return lambda name: any(pattern.match(name) for pattern in patterns)
