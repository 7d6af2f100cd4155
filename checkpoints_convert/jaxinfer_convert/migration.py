"""Manifests of older format versions, rewritten in memory. Stored parameters never move."""

from typing import Any

Json = dict[str, Any]


def from_version_1(manifest: Json) -> Json:
    """Version 1 described one kind of layer in the model's own fields, and had one dtype."""
    manifest, old = dict(manifest), dict(manifest["spec"])
    norm = {
        "kind": old.pop("norm"),
        "eps": old.pop("norm_eps"),
        "bias": old.pop("norm_bias"),
        "offset": old.pop("norm_offset"),
    }
    norms = {"input": norm, "output": norm if old.pop("output_norms") else None}
    same_names = "num_heads num_kv_heads head_dim qkv_bias out_bias alibi_slopes qkv_clip"
    attention = {name: old.pop(name) for name in same_names.split()} | {
        "type": "attention",
        "scale": old.pop("attention_scale"),
        "soft_cap": old.pop("attention_soft_cap"),
        "qk_norm": norm if old.pop("head_norms") else None,
    }
    mlp = {
        "type": "mlp",
        "intermediate_size": old.pop("intermediate_size"),
        "activation": old.pop("activation"),
        "gated": old.pop("mlp") == "gated",
        "bias": old.pop("mlp_bias"),
    }

    def layer(rope: Json | None, window: int, experts: Json | None) -> Json:
        ffn = {"type": "experts", "activation": mlp["activation"], **experts} if experts else mlp
        return {"mixer": attention | {"rope": rope, "window": window}, "ffn": ffn, "norms": norms}

    spec = old | {
        "layers": [layer(**fields) for fields in old["layers"]],
        "final_norm": norm,
        "dtype": manifest.pop("dtype"),
    }
    return manifest | {"format_version": 2, "spec": spec}
