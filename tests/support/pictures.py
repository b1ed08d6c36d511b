"""Pictures for the tests, and tiny vision checkpoints with random weights."""

import base64
import io
import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import save_file

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# tests/models/vision/reference.py writes one file here for each family, with transformers on torch.
REFERENCES = Path(__file__).parent.parent / "models/vision/references"


def sign(colour, word, size=(512, 512)):
    picture = Image.new("RGB", size, colour)
    font = ImageFont.load_default(110)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), word, fill="white", font=font, anchor="mm")
    return picture


def mosaic(width, height):
    """Return squares of random colours, so that no two patches are alike."""
    squares = np.random.RandomState(width).randint(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8)
    return Image.fromarray(squares.repeat(5, axis=0).repeat(5, axis=1)[:height, :width])


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image(data, detail="auto"):
    return {
        "type": "image_url",
        "image_url": {"url": data_url(data) if isinstance(data, bytes) else data, "detail": detail},
    }


def text(words):
    return {"type": "text", "text": words}


def random_tensor(name, shape):
    """Return a tensor that depends only on its name and shape, with a scale that keeps every layer in play."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith(("_min", "_max")):
        values = 1.5 if name.endswith("_max") else -1.5
    elif name.endswith("bias"):
        values = values / 4
    elif len(shape) < 2:
        values = 1 + values / 4
    else:
        values = values / np.sqrt(np.prod(shape[1:]))
    return np.asarray(values, np.float32)


def read_reference(family):
    return json.loads((REFERENCES / f"{family}.json").read_text())


def write_vision_model(folder, family, rename=lambda name, tensor: (name, tensor)):
    """Write the checkpoint that transformers computed the family's reference from."""
    from support.tiny import write_tokenizer

    reference = read_reference(family)
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in reference["files"].items():
        (folder / name).write_text(json.dumps(contents))
    tensors = [rename(name, random_tensor(name, shape)) for name, shape in reference["shapes"].items()]
    save_file({name: tensor.copy() for name, tensor in tensors if name}, folder / "model.safetensors")
    return write_tokenizer(folder, reference["template"], reference["special"])
