"""What 8-bit inputs cost a model: transformers in float32, with our rounding in each projection."""

import sys
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from jaxinfer_convert.quantization import quantize

TOKENS = 512


def rounded(rows, kind):
    values, scales = quantize(rows.numpy(), kind, axis=-1)
    return torch.from_numpy(np.float32(values) * scales)


@torch.no_grad()
def logprobs(name, kind=None, with_inputs=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, layer in model.named_modules():
        if kind and path.endswith("proj"):
            layer.weight.data = rounded(layer.weight.data, kind)
            if with_inputs:
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], kind))
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(topics["specialnames"][:4000])
    return model(torch.tensor([ids[:TOKENS]])).logits[0].log_softmax(-1)


if __name__ == "__main__":
    exact = logprobs(sys.argv[1])
    for kind in ("int8", "fp8"):
        for with_inputs in (False, True):
            gaps = exact - logprobs(sys.argv[1], kind, with_inputs)
            divergence = (exact.exp() * gaps).sum(-1).mean()
            print(f"{kind} weights{' and inputs' if with_inputs else ''}: KL {divergence:.4f}")
