"""The transformers side of vision.py. For each line of input, a PNG in base64, it prints the reply's first token."""

import base64
import io
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def main() -> None:
    name, dtype, question = sys.argv[1:]
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype))
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    print("loaded", flush=True)
    for line in sys.stdin:
        picture = Image.open(io.BytesIO(base64.b64decode(line)))
        inputs = processor(text=prompt, images=[picture], return_tensors="pt").to(model.dtype)
        print(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item(), flush=True)


if __name__ == "__main__":
    main()
