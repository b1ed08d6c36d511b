"""Lists the vision families, and tells whether a checkpoint will be able to read images."""

from importlib.util import find_spec
from pathlib import Path

from warmlm.errors import one_line
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.settings import Settings

# The module and the class of each model type's family.
FAMILIES = {
    "gemma3": ("gemma3", "Gemma3"),
    "gemma4": ("gemma4", "Gemma4"),
    "idefics3": ("idefics3", "Idefics3"),
    "qwen2_5_vl": ("qwen2_5", "Qwen25"),
    "qwen3_5": ("qwen3", "Qwen3"),
    "qwen3_5_moe": ("qwen3", "Qwen3"),
    "qwen3_vl": ("qwen3", "Qwen3"),
    "qwen3_vl_moe": ("qwen3", "Qwen3"),
    "smolvlm": ("idefics3", "Idefics3"),
}


def why_no_images(settings: Settings, path: Path) -> str | None:
    """Return None if the model at `path` will read images. Otherwise it is served for text, and this is the reason."""
    config = FolderCheckpoint(path.name, path).config if path.is_dir() else None
    if not config or not config.stated.get("vision_config"):
        return "this model reads only text"
    if config.model_type not in FAMILIES:
        return f"warmlm reads images with {', '.join(FAMILIES)} models, and this one is {config.model_type}"
    if settings.text_only:
        return "this model was loaded for text only"
    if settings.workers:
        return "a model that --workers share reads only text"
    if not find_spec("PIL"):
        return (
            "images need the vision extra; in a clone, run `uv tool install '.[vision]'` or `pip install '.[vision]'`"
        )
    from warmlm.models.vision.opening import open_family  # it needs Pillow

    try:
        open_family(path, settings.cache_root).load_encoder()  # this reads no weights
    except Exception as error:  # many conversions keep vision_config, and drop the encoder or its processor
        return f"this checkpoint's vision encoder can't be loaded: {one_line(error)}"
    return None
