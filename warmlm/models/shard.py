"""Shards a model between ranks, and checks that it divides by their number."""

from dataclasses import dataclass
from typing import Protocol

from mlx import nn

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.load import load_model
from warmlm.settings import Settings

MAX_RANKS = 16
# mlx-lm divides these without looking for a remainder.
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads")


class ProcessGroup(Protocol):
    """The part of `mx.distributed.Group` that sharding uses."""

    def size(self) -> int: ...

    def rank(self) -> int: ...


def is_pipelined(model: nn.Module) -> bool:
    """Return whether the model is divided by layers (pipeline parallelism), as it has no tensor parallelism."""
    return not hasattr(model, "shard")


def shard_model(model: nn.Module, group: ProcessGroup) -> None:
    """Cut the model down to this rank's shard."""
    if is_pipelined(model):
        model.model.pipeline(group)
    else:
        model.shard(group)


def check_rank_count(checkpoint: Checkpoint, settings: Settings, ranks: int) -> None:
    """Raise `StartupError` unless the model divides between this many ranks. It tries with lazy weights."""

    def refuse_unless_shardable(model: nn.Module) -> None:
        if is_pipelined(model) and not hasattr(getattr(model, "model", None), "pipeline"):
            family = checkpoint.config.model_type
            raise StartupError(
                f"mlx-lm can't split {family} models, so {checkpoint.name} runs on 1 machine only; drop --workers."
            )

    def divides(count: int) -> bool:
        def try_sharding(model: nn.Module) -> None:
            head_counts = [checkpoint.config.text.get(name) or 0 for name in _HEAD_COUNTS]
            if not is_pipelined(model) and any(heads % count for heads in head_counts):
                raise ValueError("the heads do not divide")
            shard_model(model, _TrialGroup(count))

        try:
            load_model(checkpoint, settings, shard=try_sharding)
        except (ValueError, IndexError):
            return False
        return True

    if not checkpoint.reads_lazily:  # each rank would need the memory for all of it
        raise StartupError(f"--workers can't share the GGUF model {checkpoint.name}; give its safetensors version.")
    load_model(checkpoint, settings, shard=refuse_unless_shardable)
    if ranks > MAX_RANKS or not divides(ranks):
        counts = ", ".join(str(count) for count in range(1, MAX_RANKS + 1) if count == 1 or divides(count))
        raise StartupError(
            f"{checkpoint.name} does not divide between {ranks} machines, this one included; "
            f"the counts that would work are {counts}."
        )


@dataclass(frozen=True)
class _TrialGroup:
    """A process group that exists only to try a sharding."""

    ranks: int

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return 0
