"""Which checkpoints warmlm can show images to."""

from importlib.util import find_spec
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.hub import read_json
from warmlm.settings import Settings

# In these, an image is only other embeddings for some tokens: attention stays causal, and positions plain.
MODEL_TYPES = ("idefics3", "smolvlm")


def why_no_images(settings: Settings, folder: Path) -> str | None:
    """None if the model is to read images. Raises if it is to, and can't: mlx-lm has no text half of these."""
    config = read_json(folder / "config.json")
    kind = str(config.get("model_type"))
    if not config.get("vision_config"):
        return "this model reads only text"
    if kind not in MODEL_TYPES:
        return f"warmlm reads images with {', '.join(MODEL_TYPES)} models, and this one is {kind}"
    if not find_spec("mlx_vlm"):
        raise StartupError(f"{settings.model} needs mlx-vlm; run `pip install '.[vision]'` in warmlm's checkout.")
    settings.refuse("a model that reads images", "adapter", "workers", "model_config", "text_only")
    return None
