"""Records what transformers on torch computes for a tiny checkpoint of each vision family.

Each file in references/ gets the configuration and the tensors' names as transformers saves them, and the log
probabilities of a greedy reply to a prompt with two pictures. The tests need no torch: they make the same weights
from those names. To write the files again, install torch beside warmlm, and run

    PYTHONPATH=tests python tests/models/vision/reference.py [FAMILY...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from safetensors import safe_open
from support.pictures import REFERENCES, mosaic, write_vision_model
from support.tiny import VOCAB

PARTS = ["See.", (150, 90), "and", (70, 110), "Which is it?"]  # a pair is a picture's width and height
STEPS = 4
START, END, IMAGE = 266, 267, 268  # the ids of each family's first three special tokens

TEXT = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
TEXT |= {"pad_token_id": 265, "bos_token_id": None, "eos_token_id": 264}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
# Heads of 24 numbers need padding on the kernels, as SigLIP's 72 do.
SIGLIP = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 64, "patch_size": 8}
SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}  # shorter than an image


def idefics(kind, processor):
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 4}
    tags = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return {
        "config": hf.AutoConfig.for_model(kind, **copy.deepcopy(config), image_token_id=IMAGE, pad_token_id=265),
        "special": ["<fake_token_around_image>", "<global-img>", "<image>", *tags],
        "marker": "<image>",
        "processor": getattr(hf, f"{processor}Processor"),
        "options": {"image_seq_len": 4},
        "images": getattr(hf, f"{processor}ImageProcessorPil")(
            size={"longest_edge": 128}, max_image_size={"longest_edge": 64}
        ),
    }


def gemma(config, processor, images, marker, **options):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<|image|>"}
    others = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>"}
    return {
        "config": config,
        "special": [*names.values(), *others.values()],
        "named": names | others,
        "marker": marker,
        "processor": processor,
        "options": options,
        "images": images,
    }


def gemma3():
    text = TEXT | SLIDING | {"query_pre_attn_scalar": 32, "sliding_window_pattern": 2}
    ids = {"boi_token_index": START, "eoi_token_index": END, "image_token_index": IMAGE}
    config = hf.Gemma3Config(
        text_config=text, vision_config=SIGLIP | {"vision_use_head": False}, mm_tokens_per_image=16, **ids
    )
    images = hf.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
    return gemma(config, hf.Gemma3Processor, images, "<start_of_image>", image_seq_length=16)


def gemma4(large):
    """The small models have per-layer embeddings and clipped layers. The large ones attend both ways."""
    text = TEXT | SLIDING | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCAB, "num_kv_shared_layers": 0}
    text |= {"hidden_size_per_layer_input": 0 if large else 16, "final_logit_softcapping": 30.0}
    text |= {"use_bidirectional_attention": "vision" if large else None}
    vision = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 24, "patch_size": 4}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
    vision |= {"use_clipped_linears": not large, "standardize": large}
    ids = {"boi_token_id": START, "eoi_token_id": END, "image_token_id": IMAGE}
    config = hf.Gemma4Config(text_config=text, vision_config=vision, **ids)
    images = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    return gemma(config, hf.Gemma4Processor, images, "<|image|>", feature_extractor=None, video_processor=None)


def qwen(kind, processor, text, vision, rope):
    text = TEXT | text | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, **rope}}
    vision |= {"hidden_size": 48, "intermediate_size": 64, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
    ids = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
    return {
        "config": hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision | {"patch_size": 8}, **ids),
        "special": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": processor,
        "options": {},
        "images": hf.Qwen2VLImageProcessorPil(patch_size=8),
    }


def qwen2_5():
    vision = {"window_size": 64, "fullatt_block_indexes": [1]}
    return qwen("qwen2_5_vl", hf.Qwen2_5_VLProcessor, {}, vision, {"mrope_section": [4, 6, 6]})


def qwen3(kind, text):
    vision = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    rope = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    return qwen(kind, hf.Qwen3VLProcessor, text, vision, rope)


def qwen3_5(kind, text):
    text |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    rope = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
    return qwen(kind, hf.Qwen3VLProcessor, text, {"num_position_embeddings": 25}, rope)


FAMILIES = {
    "idefics3": lambda: idefics("idefics3", "Idefics3"),
    "gemma3": gemma3,
    "gemma4_small": lambda: gemma4(large=False),
    "gemma4_large": lambda: gemma4(large=True),
    "qwen2_5_vl": qwen2_5,
    "qwen3_vl": lambda: qwen3("qwen3_vl", {}),
    "qwen3_vl_moe": lambda: qwen3("qwen3_vl_moe", EXPERTS),
    "qwen3_5": lambda: qwen3_5("qwen3_5", {}),
    "qwen3_5_moe": lambda: qwen3_5("qwen3_5_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
}


def template(marker):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def describe_checkpoint(family, folder):
    hf.AutoModelForImageTextToText.from_config(family["config"]).save_pretrained(folder)
    family["images"].save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118  (it is no dict)
    names = ("config.json", "preprocessor_config.json")
    return {
        "files": {name: json.loads((folder / name).read_text()) for name in names},
        "shapes": shapes,
        "special": family["special"],
        "template": template(family["marker"]),
        "parts": PARTS,
    }


def generate(family, folder):
    model, report = hf.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=family.get("named", {}))
    tokenizer.pad_token = "<|endoftext|>"
    with mock.patch.object(hf.ProcessorMixin, "check_argument_for_proper_class"):  # it has no video or audio part
        processor = family["processor"](image_processor=family["images"], tokenizer=tokenizer, **family["options"])
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in PARTS]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    pictures = [mosaic(*part) for part in PARTS if not isinstance(part, str)]
    inputs = processor(text=[prompt], images=[pictures], return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=STEPS,
        min_new_tokens=STEPS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tops = [torch.log_softmax(logits[0], -1).topk(5).values.tolist() for logits in output.logits]
    return {
        "prompt_tokens": inputs["input_ids"].shape[1],
        "logprobs": [[round(each, 5) for each in top] for top in tops],
    }


def write(name, reference):
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items()]
    (REFERENCES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    for name in sys.argv[1:] or FAMILIES:
        family = FAMILIES[name]()
        with tempfile.TemporaryDirectory() as folder:
            reference = describe_checkpoint(family, Path(folder))
            write(name, reference)
            results = generate(family, write_vision_model(Path(folder), name))
        write(name, reference | results | {"transformers": hf.__version__})
        print(name, results)


if __name__ == "__main__":
    main()
