"""Works out whether a model's weights fit within --memory-limit, before any is read or downloaded."""

import logging
from collections.abc import Callable

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.kernels.experts.size import NO_EXPERTS, Experts
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.config import ModelConfig

log = logging.getLogger("warmlm")

_UNMEASURED_BYTES = 512 * 2**20  # for Python and the tokenizer, where the system does not say
_ROOM_FOR_KV = 2**30  # in a limit that is suggested
_LEAST_KV = 256 * 2**20  # with less room than this, experts make way for the KV cache
_CHOSEN_KEYS = (
    "num_experts_per_tok",
    "top_k_experts",
    "experts_per_token",
    "num_experts_per_token",
    "moe_k",
    "moe_topk",
)
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_MOST_EXPERTS = 0.95  # of a model's size, where its configuration suggests more
_USUAL_DISK_SPEED = 2 * 2**30  # bytes a second, of an NVMe disk
_SCALE_BITS = 0.5  # for each weight: a 16-bit scale and bias for each group of 64


class TooLarge(StartupError):
    """A model's weights don't fit within the memory limit."""

    def without_experts(self, on_disk: int) -> "TooLarge":
        """Return the error for a model of which this many more bytes could stay on disk."""
        if not on_disk:
            return self
        return TooLarge(f"{self} That size leaves out {readable_size(on_disk)} of experts, which can stay on disk.")


def fits_whole(weight_bytes: int, room: int, can_stream: Callable[[], bool]) -> bool:
    """Return whether to keep a model's experts in memory. If they only just fit, they make way for the KV cache."""
    is_tight = weight_bytes + min(_LEAST_KV, room // 8) >= room
    return weight_bytes < room and not (is_tight and can_stream())


def stated_experts(config: ModelConfig, weight_bytes: int, quantize: int | None = None) -> Experts:
    """Estimate the experts of a model from its configuration. `weight_bytes` is the whole model's size once loaded."""
    count, layers = _stated(config, *_COUNT_KEYS), _stated(config, "num_hidden_layers")
    layers -= _stated(config, "first_k_dense_replace", "num_dense_layers")
    width = _stated(config, "moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    parameters = 3 * count * layers * width * _stated(config, "hidden_size")
    if count < 2 or parameters <= 0:
        return NO_EXPERTS
    bits = config.quantized_bits or quantize
    nbytes = min(quantized_bytes(parameters, bits) if bits else 2 * parameters, int(_MOST_EXPERTS * weight_bytes))
    return Experts(nbytes, layers, experts_per_token(config) / count)


def _stated(config: ModelConfig, *keys: str) -> int:
    """Return the first of these values that the configuration has as a positive integer, or else 0."""
    values = (config.text.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def experts_per_token(config: ModelConfig) -> int:
    return _stated(config, *_CHOSEN_KEYS) or 1


def memory_margin(limit: int) -> int:
    """Return the bytes that are set aside for activations, request bodies and the disk cache's queue."""
    return 128 * 2**20 + limit // 16


def stored_bytes(limit: int) -> int:
    """Return the bytes that are set aside for what clients ask the server to keep, such as stored responses."""
    return min(64 * 2**20, limit // 32)


def usable_memory(limit: int) -> int:
    """Return the bytes that Python, the tokenizers, the weights and the KV cache may take together."""
    return limit - memory_margin(limit) - stored_bytes(limit)


def room_beside(weight_bytes: int, limit: int, *, loaded: bool) -> int:
    """Return the bytes that these weights leave for the KV cache. `loaded` says that they are in memory already."""
    available = limit - memory_margin(limit)
    process_bytes = machine.own_bytes()
    if process_bytes is None:
        return available - weight_bytes - _UNMEASURED_BYTES
    if loaded:
        return available - max(process_bytes, weight_bytes)  # the process's figure lacks a GPU's memory
    return available - process_bytes - weight_bytes


def refuse_if_too_large(name: str, weight_bytes: int, limit: int, bits: int | None) -> None:
    """Raise `StartupError` unless weights of this size can be loaded beside what the process holds now."""
    room = room_beside(weight_bytes, limit, loaded=False)
    if room <= 0:
        raise too_large(name, weight_bytes, limit, room + weight_bytes, bits)


def refuse_download_if_too_large(
    name: str, weight_bytes: int, limit: int, bits: int | None, experts: Experts = NO_EXPERTS
) -> None:
    """Raise `StartupError` if weights of this size would not fit even with every other model unloaded.

    If they fit only with their experts on disk, say so.
    """
    room = limit - memory_margin(limit)
    if weight_bytes < room:
        return
    on_disk = experts.on_disk
    if weight_bytes - on_disk >= room:
        raise too_large(name, weight_bytes - on_disk, limit, room, bits).without_experts(on_disk)
    dense_bytes = weight_bytes - experts.nbytes
    held_bytes = room - dense_bytes
    log.warning(
        "%s has %s of experts and a memory limit of %s has room for %s of them, so the others will be read from disk "
        "as they are chosen; expect about %.1f tokens a second from a disk that reads %s a second",
        name,
        *map(readable_size, (experts.nbytes, limit, held_bytes)),
        experts.tokens_per_second(dense_bytes, held_bytes, _USUAL_DISK_SPEED),
        readable_size(_USUAL_DISK_SPEED),
    )


def too_large(name: str, weight_bytes: int, limit: int, room: int, bits: int | None) -> TooLarge:
    smaller = "use --quantize 4" if bits is None else "pick a smaller model" if bits <= 4 else "use 4-bit weights"
    return TooLarge(
        f"{name} has {readable_size(weight_bytes)} of weights, and a memory limit of {readable_size(limit)} has room "
        f"for {readable_size(max(0, room))}; {smaller}, or "
        f"{more_memory(limit, weight_bytes - room)}."
    )


def more_memory(limit: int, lacking: int = 0) -> str:
    """Say how to get more memory than `limit`. Where Metal's working set is the limit, --memory-limit does nothing."""
    from warmlm.kernels.backend import metal_working_set

    if limit != metal_working_set():
        return "raise --memory-limit"
    wanted = limit + lacking + lacking // 15 + _ROOM_FOR_KV  # the margin takes a sixteenth of what is added
    if wanted > machine.usable_bytes():
        return "use a Mac with more memory"
    return f"let the GPU have more memory with `sudo sysctl iogpu.wired_limit_mb={wanted // 2**20}`"


def loaded_bytes(checkpoint: Checkpoint, quantize: int | None) -> int:
    """Estimate the memory that a checkpoint's weights take once loaded, with --quantize if it applies."""
    return bytes_once_loaded(checkpoint.config, checkpoint.weight_bytes, checkpoint.parameter_count, quantize)


def bytes_once_loaded(config: ModelConfig, nbytes: int, parameters: int | None, quantize: int | None) -> int:
    """Estimate the same for weight files of this size, which need not be on this machine."""
    parameters = parameters or (nbytes if config.is_decoded else nbytes // 2)
    if quantize and config.quantized_bits is None:
        return quantized_bytes(parameters, quantize)
    return 2 * parameters if config.is_decoded else nbytes


def quantized_bytes(parameters: int, bits: int) -> int:
    return int(parameters * (bits + _SCALE_BITS) / 8)


def readable_size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MB"
