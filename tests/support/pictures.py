import base64
import io
import json
import shutil

import mlx.core as mx
from mlx.utils import tree_flatten
from PIL import Image, ImageDraw, ImageFont

from warmlm.models.hub import find_folder

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sign(colour, word, size=(512, 512)):
    picture, font = Image.new("RGB", size, colour), ImageFont.load_default(110)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), word, fill="white", font=font, anchor="mm")
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def write_vision_model(folder):
    """The real tokenizer and processor, before tiny random weights."""
    from mlx_vlm.models import idefics3

    shutil.copytree(find_folder(VISION_MODEL), folder, ignore=shutil.ignore_patterns("*.safetensors"))

    def change(name, edit):
        edit(value := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(value))
        return value

    def shrink(config):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        config["text_config"] |= sizes | {"num_key_value_heads": 2, "head_dim": 16}
        config["vision_config"] |= sizes | {"image_size": 128}

    change(
        "preprocessor_config.json",
        lambda each: each.update(size={"longest_edge": 256}, max_image_size={"longest_edge": 128}),
    )
    change("processor_config.json", lambda each: each.update(image_seq_len=4))
    config = change("config.json", shrink)
    parts = idefics3.ModelConfig.from_dict(config)
    parts.text_config = idefics3.TextConfig.from_dict(config["text_config"])
    parts.vision_config = idefics3.VisionConfig.from_dict(config["vision_config"])
    mx.random.seed(0)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(idefics3.Model(parts).parameters())))
    return folder
