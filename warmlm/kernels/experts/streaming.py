"""A model whose experts stay on disk: which layers they are, what they take in memory, and what speed to expect."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from mlx import nn
from mlx.utils import tree_reduce
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from warmlm.errors import StartupError
from warmlm.kernels.experts.cache import BlockShape, ExpertCache, Slots
from warmlm.kernels.experts.size import Experts
from warmlm.kernels.experts.stored import StoredExperts
from warmlm.kernels.packed import PARTS

Block = list[nn.Module]  # the layers that one router's choice goes to, in the order in which they run

_LEAST_CHUNK = 256  # tokens
_MOST_CHUNK = 2048
_ACTIVATIONS_SHARE = 1 / 8  # of the memory beside the dense weights


class Streaming:
    """Made before any weight is read. A back end then calls `open`, with the memory that it holds experts in."""

    cache: ExpertCache

    def __init__(
        self, model: nn.Module, chosen: int, room: int, let_others_run: Callable[[], None] = lambda: None
    ) -> None:
        """A token takes `chosen` experts of a block. `room` is the most memory that the dense weights can leave."""
        self.blocks = expert_blocks(model)
        self.total_bytes, self.least_bytes = expert_bytes(model)
        self.dense_bytes: int = tree_reduce(
            lambda total, array: total + array.nbytes, model.parameters(), -self.total_bytes
        )
        self.let_others_run = let_others_run
        self.chosen = chosen
        self.is_running = False  # until then the model is only rehearsed, and no expert is read
        self.is_packed_on_reading = False
        self._room = room
        # A token's activations in a block: every part's output for each chosen expert, and a quarter more as input.
        self._floats_a_choice = max(sum(layer.weight.shape[-2] for layer in block) for block in self.blocks) * 5 // 4
        self._counts = [block[0].weight.shape[0] for block in self.blocks]
        self._stored = {id(layer): _stored_of(layer) for block in self.blocks for layer in block}

    def stored(self, layer: nn.Module) -> StoredExperts:
        """Return where a layer's experts lie in the checkpoint, or raise if they are not there as they are used."""
        stored = self._stored[id(layer)]()
        if not stored:
            raise StartupError(
                "the model's experts don't fit in memory, and its files don't hold them in the form that runs; "
                "use its GGUF file or an MLX conversion, or on Linux make room in --cache-dir for a packed copy."
            )
        return stored

    def most_slots(self, slot_bytes: int) -> int:
        return min(sum(self._counts), max(*self._counts, self._room // slot_bytes))

    def open(self, slots: Slots) -> None:
        shapes = [BlockShape(count, len(block)) for count, block in zip(self._counts, self.blocks, strict=True)]
        self.cache = ExpertCache(slots, shapes, self.most_slots(slots.slot_bytes))

    @property
    def chunk_tokens(self) -> int:
        """The tokens of a prefill chunk. A chunk reads nearly every expert once, so it is as large as can be."""
        fitting = int(_ACTIVATIONS_SHARE * self._room) // self._token_bytes
        return max(_LEAST_CHUNK, min(_MOST_CHUNK, fitting // _LEAST_CHUNK * _LEAST_CHUNK))

    @property
    def fixed_bytes(self) -> int:
        """The memory that never gives way: one block, and the activations of a chunk beyond the usual one."""
        beyond_usual = (self.chunk_tokens - _LEAST_CHUNK) * self._token_bytes
        return self.cache.least_slots * self.cache.slots.slot_bytes + beyond_usual

    def report(self) -> "Report":
        cache, counts = self.cache, self.cache.counts
        held_bytes = self.total_bytes * cache.capacity // cache.experts
        disk_speed = max(1, counts.read_bytes) / max(counts.read_seconds, 1e-6)
        experts = Experts(self.total_bytes, len(self.blocks), self.chosen / cache.least_slots)
        return Report(
            total_bytes=self.total_bytes,
            memory_bytes=held_bytes,
            hit_rate=round(1 - counts.missed / max(1, counts.chosen), 3),
            read_bytes=counts.read_bytes,
            disk_bytes_per_second=int(disk_speed),
            tokens_per_second=experts.tokens_per_second(self.dense_bytes, held_bytes, disk_speed),
        )

    @property
    def _token_bytes(self) -> int:
        return 4 * self.chosen * self._floats_a_choice


@dataclass(frozen=True)
class Report:
    """The figures of /health."""

    total_bytes: int  # of all the experts
    memory_bytes: int  # of those that there is room for now
    hit_rate: float
    read_bytes: int
    disk_bytes_per_second: int  # as measured while reading experts
    tokens_per_second: float  # to expect of one reply at that speed, if no expert is a favourite


def expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that hold experts, by their paths, in the order in which they run."""
    modules = reversed(model.named_modules())
    return {path: layer for path, layer in modules if type(layer) in (SwitchLinear, QuantizedSwitchLinear)}


def expert_blocks(model: nn.Module) -> list[Block]:
    blocks: dict[str, Block] = {}
    for path, layer in expert_layers(model).items():
        blocks.setdefault(path.rpartition(".")[0], []).append(layer)
    return list(blocks.values())


def expert_bytes(model: nn.Module) -> tuple[int, int]:
    """Return the size of all of a model's experts, and of its largest block."""
    sizes = [
        sum(layer[part].nbytes for layer in block for part in PARTS if layer.get(part) is not None)
        for block in expert_blocks(model)
    ]
    return sum(sizes), max(sizes, default=0)


def mark_stored(layer: nn.Module, locate: Callable[[], StoredExperts | None]) -> None:
    """Tell a layer how to find its experts in the checkpoint. That holds for as long as it keeps its weight."""
    vars(layer)["stored"] = (weakref.ref(layer["weight"]), locate)


def are_stored(model: nn.Module) -> bool:
    """Return whether the checkpoint holds every expert in a form that can be read alone."""
    return all(_stored_of(layer)() for layer in expert_layers(model).values())


def _stored_of(layer: nn.Module) -> Callable[[], StoredExperts | None]:
    weight, locate = vars(layer).get("stored", (lambda: None, None))
    return locate if weight() is layer["weight"] else lambda: None
