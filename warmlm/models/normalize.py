"""Rewrites a configuration, as any version of transformers saves it, into the keys that mlx-lm reads.

mlx-lm's classes ignore a key that they do not know and fall back to a default, so a new spelling gives a wrong model
and no error.
"""

from collections.abc import Mapping

from warmlm.models.files import Json

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def normalize(stated: Json, overrides: Mapping[str, object]) -> Json:
    """Return the normalised configuration. An override wins over the file in either spelling."""
    config = {**stated, **overrides}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = normalize(config["text_config"], {})
    _spread_rope_parameters(config)
    return config | {key: value for key, value in overrides.items() if key != "text_config"}


def _spread_rope_parameters(config: Json) -> None:
    """transformers 5 gathers `rope_theta`, `rope_scaling` and `partial_rotary_factor` in `rope_parameters`."""
    rope = config.get("rope_parameters")
    if not rope or any(isinstance(value, dict) for value in rope.values()):
        return
    config.update({key: rope[key] for key in _NOT_SCALING if rope.get(key) is not None})
    if rope.get("rope_type", rope.get("type", "default")) != "default" and not config.get("rope_scaling"):
        config["rope_scaling"] = {key: value for key, value in rope.items() if key not in _NOT_SCALING}
