"""The values of --quantization."""

OWN_QUANTIZATIONS = "int8", "fp8", "int4"
# vLLM's names for weights that are published quantized. They change nothing, but must be true.
# Each has the kinds of stored weights that it may stand for.
PUBLISHED_QUANTIZATIONS = {
    "awq": ("blocks",),
    "awq_marlin": ("blocks",),
    "compressed-tensors": ("blocks", "fp8"),
    "fbgemm_fp8": ("fp8",),
    "gguf": ("blocks",),
    "gptq": ("blocks",),
    "gptq_marlin": ("blocks",),
    "modelopt": ("blocks", "fp8"),
    "modelopt_fp4": ("blocks",),
    "moe_wna16": ("blocks",),
    "mxfp4": ("blocks", "mxfp4"),
}
QUANTIZATIONS = *OWN_QUANTIZATIONS, *PUBLISHED_QUANTIZATIONS
