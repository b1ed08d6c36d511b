"""The model types that are BERT encoders, and their config keys. Importing this module is cheap."""

from warmlm.json_types import JsonObject

PLAIN_BERT_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")  # these also fill masks and rerank
BERT_TYPES = (*PLAIN_BERT_TYPES, "mpnet", "nomic_bert")

# Nomic's own code reads GPT-2's keys and a few more. transformers reads BERT's, and has these defaults.
_NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "activation_function": "hidden_act",
    "rotary_emb_base": "rope_theta",
    "moe_top_k": "num_experts_per_tok",
}
_NOMIC_DEFAULTS: JsonObject = {
    "hidden_act": "silu",
    "rope_theta": 1000.0,
    "qkv_proj_bias": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
}


def first_position(config: JsonObject) -> int:
    """Return the position of an encoder's first token. RoBERTa and its kin count from past the padding token's id."""
    usual = 0 if config["model_type"] in ("bert", "nomic_bert") else int(config.get("pad_token_id", 1)) + 1
    return int(config.get("first_position", usual))


def with_bert_keys(config: JsonObject) -> JsonObject:
    """Return a configuration that has BERT's keys for its sizes, whatever its own names for them are."""
    if config["model_type"] == "mpnet":
        return config | {"type_vocab_size": 0}
    if config["model_type"] != "nomic_bert":
        return config
    renamed = {ours: config[theirs] for theirs, ours in _NOMIC_KEYS.items() if config.get(theirs) is not None}
    config = _NOMIC_DEFAULTS | config | renamed
    scaling = config.get("rope_scaling") or {}
    if scaling and not config.get("rotary_scaling_factor"):
        config |= {"rope_type": scaling["type"], "rotary_scaling_factor": scaling["factor"]}
        config.setdefault("max_trained_positions", config.get("max_position_embeddings", 2048))
    return config
