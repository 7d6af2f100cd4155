"""Which matrices are served in 8 bits, given the checkpoint, the flag and the kernels."""

import logging
import re

from jaxinfer.errors import StartupError
from jaxinfer.kernels.interfaces import Kernels
from jaxinfer_convert.spec import ModelSpec, QuantizationSpec

logger = logging.getLogger(__name__)


def served_quantization(
    spec: ModelSpec, asked: str | None, kernels: Kernels, is_roomy: bool
) -> QuantizationSpec | None:
    """Kernels take one scale for each output. Weights that they cannot read as they are stored
    are widened where memory `is_roomy`, and else become int8, which adds the least error."""
    stored = spec.quantization
    if asked and asked not in kernels.quantizations:
        raise StartupError(
            f"--quantization {asked} cannot run on the {kernels.name} kernels of this device. "
            "Use --quantization int8."
        )
    if asked and not (stored and stored.kind == asked):
        served = QuantizationSpec(asked, spec.quantizable())  # type: ignore[arg-type]
    elif not stored:
        return None
    elif asked or (stored.kind in kernels.quantizations and not stored.block):
        served = QuantizationSpec(stored.kind, _fusable(spec, stored.paths))
    elif is_roomy:
        logger.info(
            "The %s weights are widened to %s. --quantization int8 keeps them in 8 bits",
            *(stored.kind, kernels.dtype),
        )
        return None
    else:
        served = QuantizationSpec("int8", _fusable(spec, stored.paths))
    if stored and (stored.block or stored.kind != served.kind):
        logger.warning(
            "The %s weights are rounded again, to %s with one scale for each output",
            *(stored.kind, served.kind),
        )
    return served


def _fusable(spec: ModelSpec, paths: tuple[str, ...]) -> tuple[str, ...]:
    """Projections that are fused need one type, so one that is wide keeps the others wide."""

    def fused(path: str) -> str:
        return re.sub("/(key|value)/", "/query/", path).replace("/gate/", "/up/")

    wide = set(map(fused, set(spec.quantizable()).difference(paths)))
    return tuple(path for path in paths if fused(path) not in wide)
