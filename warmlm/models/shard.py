"""How a model is split between machines, and between how many it can be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from warmlm.errors import StartupError
from warmlm.models.load import build_model
from warmlm.models.tokenizer import text_config
from warmlm.settings import Settings

MAX_MACHINES = 16
# mlx-lm divides these without looking for a remainder.
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads")


def splits_by_layers(model: Any) -> bool:
    return not hasattr(model, "shard")


def split(model: Any, group: Any) -> None:
    (model.model.pipeline if splits_by_layers(model) else model.shard)(group)


def check_machine_count(settings: Settings, folder: Path, machines: int) -> None:
    """Tries it on the lazily loaded model, so no weight is read."""
    config = text_config(folder)
    build = partial(build_model, settings.model, folder, replace(settings, memory_limit=2**60))

    def works(count: int) -> bool:
        try:
            build(split=_trial(config, count))
        except (ValueError, IndexError):
            return False
        return True

    def refuse_unless_splittable(model: Any) -> None:
        if not (hasattr(model, "shard") or hasattr(getattr(model, "model", None), "pipeline")):
            kind = config.get("model_type")
            raise StartupError(
                f"mlx-lm can't split {kind} models, so {settings.model} runs on 1 machine only; drop --workers."
            )

    build(split=refuse_unless_splittable)
    if machines > MAX_MACHINES or not works(machines):
        counts = ", ".join(str(count) for count in range(1, MAX_MACHINES + 1) if count == 1 or works(count))
        raise StartupError(
            f"{settings.model} does not divide between {machines} machines, this one included; "
            f"the counts that would work are {counts}."
        )


def _trial(config: dict[str, Any], count: int) -> Callable[[Any], None]:
    def attempt(model: Any) -> None:
        if not splits_by_layers(model) and any((config.get(name) or 0) % count for name in _HEAD_COUNTS):
            raise ValueError("the heads do not divide")
        split(model, _Imagined(count))

    return attempt


@dataclass(frozen=True)
class _Imagined:
    """All that splitting asks of a group."""

    machines: int

    def size(self) -> int:
        return self.machines

    def rank(self) -> int:
        return 0
