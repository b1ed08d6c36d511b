"""Tiny LLaDA checkpoints in the published layout, and that architecture again in plain numpy."""

import json

import numpy as np
from safetensors.numpy import save_file

from support.tiny import VOCAB, write_tokenizer

MASK = 266  # the first token that `write_tokenizer` adds for us


def write_llada(folder, size=64, inner=128, layers=2, heads=4, kv_heads=2, width=VOCAB, **more):
    config = {
        "model_type": "llada",
        "architectures": ["LLaDAModelLM"],
        "auto_map": {"AutoConfig": "configuration_llada.LLaDAConfig", "AutoModel": "modeling_llada.LLaDAModelLM"},
        "activation_type": "silu",
        "alibi": False,
        "block_type": "llama",
        "d_model": size,
        "embedding_size": width,
        "include_bias": False,
        "layer_norm_type": "rms",
        "mask_token_id": MASK,
        "max_sequence_length": 1024,
        "mlp_hidden_size": inner,
        "n_heads": heads,
        "n_kv_heads": kv_heads,
        "n_layers": layers,
        "rms_norm_eps": 1e-5,
        "rope": True,
        "rope_theta": 500000.0,
        "vocab_size": width,
        "weight_tying": False,
        **more,
    }
    narrow, random = size // heads * kv_heads, np.random.default_rng(0)
    block = {
        **dict.fromkeys(("attn_norm", "ff_norm"), (size,)),
        **dict.fromkeys(("q_proj", "attn_out"), (size, size)),
        **dict.fromkeys(("k_proj", "v_proj"), (narrow, size)),
        **dict.fromkeys(("ff_proj", "up_proj"), (inner, size)),
        "ff_out": (size, inner),
    }
    shapes = {"wte": (width, size), "ln_f": (size,), "ff_out": (width, size)}
    shapes |= {f"blocks.{index}.{name}": shape for index in range(layers) for name, shape in block.items()}
    weights = {
        f"model.transformer.{name}.weight": random.normal(len(shape) == 1, 2 * shape[-1] ** -0.5, shape).astype("f4")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("configuration_llada.py", "modeling_llada.py"):
        (folder / name).write_text("raise SystemExit('remote code was run')")
    write_tokenizer(folder, special=("<|mdm_mask|>",))
    return config, weights


def reference_logits(config, weights, tokens, frozen=None, block=None):
    """Also gives each layer's keys and values. With `frozen` ones, only those in `block` are new."""
    size, count, kept = config["d_model"] // config["n_heads"], len(tokens), []
    turns = np.exp(1j * np.outer(np.arange(count), config["rope_theta"] ** (-np.arange(0, size, 2) / size)))

    def weight(name):
        return weights[f"model.transformer.{name}.weight"].astype(np.float64)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    def turned(heads):
        pairs = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * turns[:, None]
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weight("wte")[tokens]
    for index in range(config["n_layers"]):
        at = f"blocks.{index}."
        q, k, v = (
            (norm(x, at + "attn_norm") @ weight(f"{at}{name}_proj").T).reshape(count, -1, size) for name in "qkv"
        )
        both = np.stack([turned(k), v])
        if frozen:
            both, new = frozen[index].copy(), both
            both[:, block] = new[:, block]
        kept.append(both)
        k, v = np.repeat(both, config["n_heads"] // config["n_kv_heads"], axis=2)
        scores = np.exp(np.einsum("qhd,khd->hqk", turned(q), k) / size**0.5)
        x = (
            x
            + np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v).reshape(count, -1)
            @ weight(at + "attn_out").T
        )
        gate, up = (norm(x, at + "ff_norm") @ weight(at + name).T for name in ("ff_proj", "up_proj"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(at + "ff_out").T
    return norm(x, "ln_f") @ weight("ff_out").T, kept
