"""Opens a checkpoint's vision family. A first start asks transformers for its config, and keeps the answer."""

import copy
import json
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.files import read_file
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.store.prepared import PreparedFile
from warmlm.models.vision.family import Config, Family, Tile
from warmlm.models.vision.support import FAMILIES

_INNER_CONFIGS = ("text_config", "vision_config")
_SAMPLE_SIZE = (64, 64)


def open_family(folder: Path, cache_root: Path | None = None) -> Family:
    checkpoint = FolderCheckpoint(folder.name, folder)
    inputs = [read_file(path) for path in sorted(folder.glob("*processor_config.json"))]
    file = PreparedFile(checkpoint, cache_root, "vision", inputs) if cache_root else None
    parts = file.read() if file else None
    if parts is None:
        parts = [json.dumps(_prepare(checkpoint)).encode()]
        checkpoint.stamp.verify()
        if file:
            file.write(parts)
    prepared = json.loads(parts[0])
    family = _family_of(checkpoint, prepared["config"])
    family.sample = Tile(np.zeros(prepared["patches"], np.float32), prepared["rows"], prepared["columns"])
    return family


def _prepare(checkpoint: FolderCheckpoint) -> JsonObject:
    """Return the config and the size of a sample tile. That also shows that the image processor works."""
    from transformers import CONFIG_MAPPING

    stated = checkpoint.config.stated
    # transformers fills in the defaults, and reads older config keys.
    config = _attributes(CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated)))
    tile = _family_of(checkpoint, config).prepare(Image.new("RGB", _SAMPLE_SIZE), low_detail=True).tiles[0]
    return {"config": config, "patches": tile.patches.shape, "rows": tile.rows, "columns": tile.columns}


def _attributes(config: Any) -> JsonObject:
    """Return the values of a config of transformers', under their other names too."""
    values: JsonObject = config.to_dict()
    values |= {alias: values[name] for alias, name in config.attribute_map.items() if name in values}
    return values | {name: _attributes(getattr(config, name)) for name in _INNER_CONFIGS if values.get(name)}


def _family_of(checkpoint: FolderCheckpoint, values: JsonObject) -> Family:
    module, name = FAMILIES[checkpoint.config.model_type]
    config = Config(**values | {inner: Config(**values[inner]) for inner in _INNER_CONFIGS})
    family: Family = getattr(import_module(f"warmlm.models.vision.families.{module}"), name)(checkpoint, config)
    return family
