"""Random LoRA adapters in PEFT's layout, for any model's folder, made without torch."""

import re

import numpy as np

from converting import write_adapter
from jaxinfer_convert import source

PROJECTIONS = r".*layers\.\d+\..*_proj"


def write_random(folder, base, seed=0, targets=PROJECTIONS, size=0.1, r=4, **settings):
    """`base` is a model's folder, or its torch modules' shapes as [out, in]."""
    draw, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in (base if isinstance(base, dict) else matrices(base)).items():
        if re.fullmatch(targets, module):
            down, up = (draw.standard_normal(s, np.float32) for s in ((r, inputs), (outputs, r)))
            tensors[f"{module}.lora_A.weight"] = down / np.float32(inputs**0.5)
            tensors[f"{module}.lora_B.weight"] = up * np.float32(size)
    modules = sorted({name.split(".")[-3] for name in tensors})
    return write_adapter(folder, tensors, r=r, lora_alpha=r, target_modules=modules, **settings)


def matrices(base):
    tensors = source.stored_tensors(base).values()
    return {t.name.removesuffix(".weight"): t.shape for t in tensors if len(t.shape) == 2}
