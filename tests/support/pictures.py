import base64
import io

from PIL import Image, ImageDraw, ImageFont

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
