"""Tiny embedders, rerankers and a PEFT adapter with seeded weights, in the layouts that they are published in."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

import warmlm
from support.seeded import references, seeded_weights
from support.tiny import VOCAB, write_tokenizer

PAIR_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{% if m.role == 'document' %}Text: {% endif %}{{ m.content }}\n{% endfor %}"
    "<|im_end|>"
)
_BERT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 66,
    "pad_token_id": 1,
    "id2label": {"0": "LABEL_0"},
}
MIXTURE = {"moe_every_n_layers": 2, "num_experts": 4, "moe_top_k": 2}
TEXTS = ("the cat", "a dog", "Seven jars stand on the third shelf. " * 4)
# The first two values of each text's vector, from sentence-transformers.
EXPECTED = {
    "mpnet": [[0.16546, 0.14043], [0.16336, 0.17204], [0.24301, 0.13133]],
    "mpnet with tanh": [[0.28471, 0.17761], [0.28105, 0.24166], [0.28652, 0.2535]],
    "nomic": [[0.10881, 0.08405], [0.08411, 0.08145], [0.07067, 0.08278]],
    "scaled nomic": [[0.10881, 0.08405], [0.08411, 0.08145], [0.0702, 0.08226]],
    "gemma": [[-0.02334, 0.11205], [0.01002, -0.00618], [0.04418, -0.06182]],
}


def vectors_of(name, texts=TEXTS):
    with warmlm.Model(str(name), cache_disk=0, threads=1) as model:
        return np.array(model.embed(texts))


def write_cross_encoder(folder, family="bert"):
    layers = {f"encoder.layer.0.attention.{name}": [32, 32] for name in ("self.query", "self.key", "self.value")}
    layers |= {"encoder.layer.0.attention.output.dense": [32, 32], "encoder.layer.0.output.dense": [32, 64]}
    layers |= {"encoder.layer.0.intermediate.dense": [64, 32], "embeddings.LayerNorm": [32]}
    layers |= {f"encoder.layer.0.{name}output.LayerNorm": [32] for name in ("attention.", "")}
    layers = {f"{family}.{name}": shape for name, shape in layers.items()}
    first, second = (
        ("bert.pooler.dense", "classifier") if family == "bert" else ("classifier.dense", "classifier.out_proj")
    )
    layers |= {first: [32, 32], second: [1, 32]}
    shapes = _with_biases(layers)
    tables = {"word": VOCAB, "position": 66, "token_type": 2}
    shapes |= {f"{family}.embeddings.{name}_embeddings.weight": [rows, 32] for name, rows in tables.items()}
    config = _BERT | {"model_type": family, "architectures": [f"{family.title()}ForSequenceClassification"]}
    _write(folder, config, shapes, None)
    between = "<|im_end|> $B:1 <|im_end|>:1" if family == "bert" else "<|im_end|> <|im_end|> $B <|im_end|>"
    _frame(folder, "<|im_start|> $A <|im_end|>", f"<|im_start|> $A {between}")
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    _update(folder / "tokenizer_config.json", sep_token="<|im_end|>", model_max_length=64, model_input_names=inputs)
    return folder


def write_mpnet(folder):
    layers = {f"attention.attn.{name}": [32, 32] for name in "qkvo"}
    layers |= {"intermediate.dense": [64, 32], "output.dense": [32, 64]}
    layers |= {"attention.LayerNorm": [32], "output.LayerNorm": [32]}
    shapes = _with_biases({f"encoder.layer.0.{name}": shape for name, shape in layers.items()})
    shapes |= _with_biases({"embeddings.LayerNorm": [32], "pooler.dense": [32, 32]})
    shapes |= {"embeddings.word_embeddings.weight": [VOCAB, 32], "embeddings.position_embeddings.weight": [258, 32]}
    shapes["encoder.relative_attention_bias.weight"] = [32, 2]
    config = _BERT | {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"], "max_position_embeddings": 258}
    return _write_embedder(folder, config, shapes)


def write_nomic(folder, **changes):
    """Its configuration has only the keys of Nomic's own code. With `moe_every_n_layers`, it is the mixture."""
    config = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "vocab_size": VOCAB, "n_positions": 256}
    config |= {"n_embd": 32, "n_inner": 64, "n_layer": 2, "n_head": 2, "rotary_emb_base": 100, **changes}
    config["auto_map"] = {"AutoConfig": "configuration_hf_nomic_bert.NomicBertConfig"}
    is_mixture = "moe_every_n_layers" in config
    config |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), is_mixture)
    config["activation_function"] = "gelu" if is_mixture else "swiglu"
    shapes = {"embeddings.word_embeddings.weight": [VOCAB, 32], "embeddings.token_type_embeddings.weight": [2, 32]}
    shapes |= _with_biases({"emb_ln": [32]})
    for index in (0, 1):
        linear = {"attn.Wqkv": [96, 32], "attn.out_proj": [32, 32]}
        if not is_mixture:
            linear |= {"mlp.fc11": [64, 32], "mlp.fc12": [64, 32], "mlp.fc2": [32, 64]}
        elif index == 0:
            linear |= {"mlp.fc1": [64, 32], "mlp.fc2": [32, 64]}
        layer = {name: shape for name, shape in _with_biases(linear).items() if is_mixture or "weight" in name}
        layer |= _with_biases({"norm1": [32], "norm2": [32]})
        if is_mixture and index == 1:
            layer |= {"mlp.router.layer.weight": [4, 32], "mlp.experts.bias": [32]}
            layer |= {"mlp.experts.mlp.w1": [256, 32], "mlp.experts.mlp.w2": [256, 32]}
        shapes |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    return _write_embedder(folder, config, shapes)


def write_embedding_gemma(folder):
    reference = references()["gemma3_text"]
    first = {name.removeprefix("model.layers.0"): shape for name, shape in reference["shapes"].items() if ".0." in name}
    shapes = {f"layers.{index}{name}": shape for index in range(6) for name, shape in first.items()}
    config = reference["config"] | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
    config |= {
        "vocab_size": VOCAB,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    }
    _write_embedder(folder, config, shapes | {"embed_tokens.weight": [VOCAB, 64], "norm.weight": [64]})
    return add_dense_modules(folder, [64, 96, 48], "torch.nn.modules.linear.Identity", bias=False)


def add_dense_modules(folder, sizes, activation, *, bias):
    """Put them between an embedder's pooling and its normalising."""
    *before, normalize = json.loads((folder / "modules.json").read_text())
    for index, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        module = folder / f"{index}_Dense"
        module.mkdir()
        options = {"in_features": inputs, "out_features": outputs, "bias": bias, "activation_function": activation}
        _update(module / "config.json", **options)
        shapes = {"linear.weight": [outputs, inputs]} | ({"linear.bias": [outputs]} if bias else {})
        save_file(seeded_weights(shapes), module / "model.safetensors")
        before.append({"name": module.name, "path": module.name, "type": "sentence_transformers.models.Dense"})
    (folder / "modules.json").write_text(json.dumps([*before, normalize]))
    return folder


def _write_embedder(folder, config, shapes):
    _write(folder, config, shapes, None)
    _frame(folder, "<|im_start|> $A <|im_end|>", "$A $B")
    size = config.get("hidden_size") or config["n_embd"]
    _modules(folder, "models", Pooling={"word_embedding_dimension": size, "pooling_mode": "mean"}, Normalize=None)
    return folder


def _with_biases(layers):
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}


def write_qwen3(folder, job):
    """`job` is "embedder", "reranker" or "classifier"."""
    reference = references()["qwen3"]
    shapes = {name: [VOCAB, 64] if shape[0] == 96 else shape for name, shape in reference["shapes"].items()}
    config = reference["config"] | {"vocab_size": VOCAB, "pad_token_id": 265}
    if job != "reranker":
        del shapes["lm_head.weight"]
    if job == "classifier":
        shapes["score.weight"] = [1, 64]
        config |= {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
        config["label2id"] = {"LABEL_0": 0}
    if job == "embedder":
        shapes = {name.removeprefix("model."): shape for name, shape in shapes.items()}
    _write(folder, config, shapes, None if job == "embedder" else PAIR_TEMPLATE)
    if job == "embedder":
        _frame(folder, "$A <|endoftext|>", "$A $B <|endoftext|>")
        pooling = {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
        _modules(folder, "models", Pooling=pooling, Normalize=None)
    if job == "reranker":
        _modules(folder, "cross_encoder.modules", LogitScore={"true_token_id": 70, "false_token_id": 80})
        _update(folder / "sentence_bert_config.json", transformer_task="text-generation")
        _use_template(folder, "logits", "causal_logits")
        _update(folder / "config_sentence_transformers.json", model_type="CrossEncoder")
    return folder


def write_templated_embedder(folder):
    _update(write_qwen3(folder, "embedder") / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    _use_template(folder, "last_hidden_state", "token_embeddings")
    return folder


def _use_template(folder, output, name):
    method = {"method": "forward", "method_output_name": output}
    modalities = {"text": method, "message": method | {"format": "flat"}}
    _update(folder / "sentence_bert_config.json", modality_config=modalities, module_output_name=name)


def write_peft_adapter(folder, **options):
    """It fits the "llama" reference."""
    layers = {
        f"model.layers.{index}.self_attn.{name}": rows
        for index in (0, 1)
        for name, rows in (("q_proj", 64), ("v_proj", 32))
    }
    shapes = {f"base_model.model.{path}.lora_A.weight": [4, 64] for path in layers}
    shapes |= {f"base_model.model.{path}.lora_B.weight": [rows, 4] for path, rows in layers.items()}
    folder.mkdir()
    save_file(seeded_weights(shapes), folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    _update(folder / "adapter_config.json", **config | options)
    return folder


def _write(folder, config, shapes, template):
    folder.mkdir(exist_ok=True)
    save_file(seeded_weights(shapes), folder / "model.safetensors", {"format": "pt"})
    _update(folder / "config.json", **config)
    write_tokenizer(folder, template)
    _update(folder / "tokenizer_config.json", pad_token="<|endoftext|>")


def _frame(folder, single, pair):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(text, tokenizer.token_to_id(text)) for text in ("<|im_start|>", "<|im_end|>", "<|endoftext|>")]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))


def _modules(folder, package, **configs):
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(configs.items(), 1):
        path = f"{index}_{name}"
        modules.append(
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{package}.{name}"}
        )
        if config:
            (folder / path).mkdir()
            _update(folder / path / "config.json", **config)
    (folder / "modules.json").write_text(json.dumps(modules))


def _update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))
