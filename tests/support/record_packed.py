"""Records small packed weights, and what their makers' libraries decode them to.

    PYTHONPATH=tests/support python -m record_packed

It needs autoawq, gptqmodel, compressed-tensors and nvidia-modelopt, which no extra installs.
"""

import json
from importlib.metadata import version
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from cases import EXPECTED

OUTPUTS, INPUTS = 32, 64


def weights():
    torch.manual_seed(0)
    return torch.randn(OUTPUTS, INPUTS) * (torch.rand(OUTPUTS, 1) + 0.5) / 8


def linear():
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = weights()
    return layer


def scales_and_zeros(bits, groups, is_symmetric):
    """[outputs, groups]"""
    middle = 2**bits // 2
    scales = ((torch.rand(OUTPUTS, groups) + 1) / 4 / middle).half().float()
    zeros = torch.randint(middle // 2, 3 * middle // 2, scales.shape)
    return scales, torch.full_like(zeros, middle) if is_symmetric else zeros


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, (scales, zeros) = linear(), scales_and_zeros(4, 2, False)
    lowest, highest = ((side - zeros) * scales for side in (0, 15))
    layer.weight.data.clamp_(*(a.repeat_interleave(32, 1) for a in (lowest, highest)))
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T, zeros.T.float())
    decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    stated = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return stated, packed.state_dict(), decoded


def gptq(bits, group, sym, desc_act=False, layout="gptq", by_gptqmodel=True):
    from gptqmodel.nn_modules.qlinear import torch as kernels
    from gptqmodel.utils import model as formats

    size = INPUTS if group == -1 else group
    layer, (scales, zeros) = linear(), scales_and_zeros(bits, -(-INPUTS // size), sym)
    if by_gptqmodel and not sym:
        zeros[::5] = 0
    groups = (torch.randperm(INPUTS) if desc_act else torch.arange(INPUTS)).int() // size
    packed = kernels.TorchLinear(bits, group, sym, desc_act, INPUTS, OUTPUTS, register_buffers=True)
    packed.pack_original(layer, scales, zeros.float(), groups)
    if layout == "gptq":
        formats.convert_gptq_v2_to_v1_format_module(
            packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    parts = {name: part.clone() for name, part in packed.state_dict().items()}
    if layout == "gptq":
        formats.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
    packed.scales = packed.scales.float()
    packed.enable_wf_unsqueeze = True
    stated = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    stated |= {"desc_act": desc_act, "checkpoint_format": layout}
    if by_gptqmodel:
        stated["meta"] = {"quantizer": [f"gptqmodel:{version('gptqmodel')}"]}
    return stated, parts, kernels.PackableQuantLinear.dequantize_weight(packed).T


def compressed(layout, **settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = QuantizationArgs(**settings), weights()
    scheme, state = QuantizationScheme(targets=["Linear"], weights=args), {"weight": weight}
    grouped = weight.reshape(OUTPUTS, -1, args.group_size or INPUTS)
    grouped = weight.reshape(1, -1) if args.strategy == "tensor" else grouped
    if "nvfp4" in layout:
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    whole = state.get("weight_global_scale")
    scale, zero = calculate_qparams(grouped.amin(-1), grouped.amax(-1), args, global_scale=whole)
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(layout)
    parts = compressor.compress(state, scheme)
    restored = compressor.decompress(parts, scheme)
    decoded = restored["weight"]
    if args.type == "float":  # `decompress` rounds to bfloat16, so its two steps are taken in full
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(parts["weight_packed"], OUTPUTS, INPUTS, torch.float32)
        decoded = dequantize(
            values, restored["weight_scale"].float(), None, args, global_scale=whole
        )
        torch.testing.assert_close(decoded, restored["weight"].float(), rtol=0.01, atol=0)
    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json", exclude_none=True)}
    stated = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return stated | {"config_groups": {"group_0": group}}, parts, decoded


def modelopt(name):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    group = 16 if name == "NVFP4" else 32
    if name == "NVFP4":
        packed, scale, whole = NVFP4QTensor.quantize(weights(), group)
        decoded = packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: group})
        parts = {"weight_scale": scale, "weight_scale_2": whole, "input_scale": torch.ones(())}
    else:
        packed, scale = MXFP4QTensor.quantize(weights(), group)
        decoded = packed.dequantize(scale=scale, block_sizes={-1: group})
        parts = {"weight_scale": scale.reshape(OUTPUTS, -1)}
    own = {"quant_algo": name, "group_size": group, "exclude_modules": ["lm_head"]}
    stated = convert_hf_quant_config_format({"quantization": own})
    return stated, parts | {"weight": packed._quantized_data}, decoded


def record():
    int4, fp4 = {"num_bits": 4, "group_size": 32}, {"num_bits": 4, "type": "float"}
    channel = {"strategy": "channel", "symmetric": False}
    nvfp4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    mxfp4 = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    cases = {
        "awq": awq(),
        "gptq": gptq(4, 32, True, by_gptqmodel=False),
        "gptq_act_order": gptq(4, 16, False, desc_act=True),
        "gptq_early_asymmetric": gptq(4, 32, False, by_gptqmodel=False),
        "gptq_v2_channel": gptq(4, -1, False, layout="gptq_v2"),
        "gptq_8": gptq(8, 32, False, desc_act=True),
        "w4a16": compressed("pack-quantized", **int4),
        "w4a16_asymmetric": compressed("pack-quantized", **int4, symmetric=False),
        "w8a16_channel": compressed("pack-quantized", num_bits=8, **channel),
        "w4a8": compressed("int-quantized", num_bits=4, **channel),
        "w8a8_tensor": compressed("int-quantized", num_bits=8, strategy="tensor"),
        "nvfp4": compressed("nvfp4-pack-quantized", **fp4, **nvfp4),
        "mxfp4": compressed("mxfp4-pack-quantized", **fp4, **mxfp4),
        "modelopt_nvfp4": modelopt("NVFP4"),
        "modelopt_mxfp4": modelopt("MXFP4"),
    }
    tensors = {}
    for case, (_, parts, decoded) in cases.items():
        # Outputs at each place in a word of eight.
        for name, tensor in (parts | {"decoded": decoded.float()[::3]}).items():
            tensors[f"{case}.{name}"] = tensor.detach().contiguous().clone()
    libraries = "autoawq", "gptqmodel", "compressed-tensors", "nvidia-modelopt"
    notes = {"configs": {case: stated for case, (stated, *_) in cases.items()}}
    notes["versions"] = {name: version(name) for name in libraries}
    save_file(
        tensors, EXPECTED / "packed.safetensors", {k: json.dumps(v) for k, v in notes.items()}
    )


if __name__ == "__main__":
    record()
