"""Weights that are published block-quantized: AWQ, GPTQ, compressed-tensors and ModelOpt."""
