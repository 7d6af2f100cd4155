"""The frozen description of a model: its architecture, and the parameters that it stores.

Every checkpoint holds its spec. A new field needs a default that keeps the meaning of the
checkpoints written without it.
"""

from jaxinfer_convert.spec.attention import AttentionSpec, QueryGain, RopeSpec
from jaxinfer_convert.spec.blocks import SMALLEST_BLOCK, BlockFormat, leaves_of
from jaxinfer_convert.spec.encoder import EncoderSpec
from jaxinfer_convert.spec.ffn import Activation, ClampedGLU, ExpertsSpec, MLPSpec, RouterSpec
from jaxinfer_convert.spec.latent import LatentAttentionSpec
from jaxinfer_convert.spec.layer_inputs import LayerInputsSpec
from jaxinfer_convert.spec.layers import LayerNorms, LayerSpec
from jaxinfer_convert.spec.model import MXFP4_BLOCK, QUANTIZED_DTYPES, ModelSpec, QuantizationSpec
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import Axis, Parameter, Parameters, Shape, plain_axis
from jaxinfer_convert.spec.recurrent import GatedDeltaSpec, MambaSpec, RecurrentSpec, ShortConvSpec
from jaxinfer_convert.spec.vision import VisionSpec

__all__ = [
    "MXFP4_BLOCK",
    "QUANTIZED_DTYPES",
    "SMALLEST_BLOCK",
    "Activation",
    "AttentionSpec",
    "Axis",
    "BlockFormat",
    "ClampedGLU",
    "EncoderSpec",
    "ExpertsSpec",
    "GatedDeltaSpec",
    "LatentAttentionSpec",
    "LayerInputsSpec",
    "LayerNorms",
    "LayerSpec",
    "MLPSpec",
    "MambaSpec",
    "ModelSpec",
    "NormSpec",
    "Parameter",
    "Parameters",
    "QuantizationSpec",
    "QueryGain",
    "RecurrentSpec",
    "RopeSpec",
    "RouterSpec",
    "Shape",
    "ShortConvSpec",
    "VisionSpec",
    "leaves_of",
    "plain_axis",
]
