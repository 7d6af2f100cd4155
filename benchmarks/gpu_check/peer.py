"""transformers' `generate` in bfloat16, on the work that the server was given."""

from gpu_check.common import (
    PREFILL,
    PROMPT,
    STREAMS,
    TINY_REPLY,
    best_seconds,
    config_of,
    torch_device,
)

STEPS = 32


def measure(is_tiny, shape):
    if not (device := torch_device(is_tiny)):
        return
    import torch
    import transformers

    config, steps = config_of(shape, is_tiny), TINY_REPLY if is_tiny else STEPS
    # Its grouped experts need aligned sizes.
    options = {"experts_implementation": "eager"} if is_tiny else {}
    with torch.device(device):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(
            settings, dtype=torch.bfloat16, **options
        )

    def seconds(streams, length, new):
        ids = torch.randint(config["vocab_size"], (streams, length), device=device)
        sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
        fields = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0, **sampling}
        mask = torch.ones_like(ids)
        return best_seconds(lambda: model.generate(ids, attention_mask=mask, **fields).cpu(), 1)

    model.eval()
    print(f"{'transformers':<22}{'tokens/s':>10}")
    for streams in STREAMS:
        taken = seconds(streams, PROMPT, steps + 1) - seconds(streams, PROMPT, 1)
        print(f"{f'decode, {streams} streams':<22}{streams * steps / taken:>10.1f}")
    print(f"{f'prefill of {PREFILL}':<22}{4 * PREFILL / seconds(4, PREFILL, 1):>10.1f}")
