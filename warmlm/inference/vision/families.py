"""Which checkpoints warmlm can show images to."""

from importlib.util import find_spec
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.inference.host import import_mlx_lm
from warmlm.inference.hub import read_json
from warmlm.settings import Settings

# In these, an image is only other embeddings for some tokens: attention stays causal, and positions plain.
MODEL_TYPES = ("idefics3", "smolvlm")
INSTALL = "install the vision extra with `pip install '.[vision]'` in warmlm's checkout"


def why_blind(settings: Settings, folder: Path) -> str | None:
    """None if the model is to read images. Raises if it can't even be served as a text model."""
    config = read_json(folder / "config.json")
    kind = str(config.get("model_type"))
    if not config.get("vision_config"):
        return "this model reads only text"
    if kind not in MODEL_TYPES:
        reason = f"warmlm reads images with {', '.join(MODEL_TYPES)} models, and this one is {kind}"
    elif not find_spec("mlx_vlm"):
        reason = f"images need mlx-vlm; {INSTALL}"
    elif flag := settings.first_given("adapter", "workers", "sock", "model_config", "text_only"):
        reason = f"images can't be read with {flag}"
    else:
        return None
    if not settings.sock and not _mlx_lm_has(kind):
        raise StartupError(f"can't serve {settings.model}: {reason}.")
    return reason


def _mlx_lm_has(kind: str) -> bool:
    import_mlx_lm()
    from mlx_lm.utils import MODEL_REMAPPING

    return kind.isidentifier() and bool(find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(kind, kind)}"))
