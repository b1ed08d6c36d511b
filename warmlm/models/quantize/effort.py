"""Decides how much work --quantize puts in, and does that work."""

import logging

from mlx import nn

from warmlm import machine
from warmlm.errors import RequestError, StartupError, one_line
from warmlm.kernels.backend import choose_backend
from warmlm.models import fit
from warmlm.models.checkpoint.base import Checkpoint, ReadOptions
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.quantize import rounding
from warmlm.models.weights import bytes_of
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_MOST_PARAMETERS = 2.2e9  # a larger model is calibrated only with --quantize-effort high
_MOST_TOKENS = 4096
_TOKENS_A_CHANNEL = 4  # more tokens do not improve a narrow model


def wants_calibration(checkpoint: Checkpoint, model: nn.Module, settings: Settings, kind: Kind, sharded: bool) -> bool:
    """Return whether to calibrate. `model` is the unquantised one. Raise if it is asked for and can't be done."""
    if settings.quantize_effort == "none" or kind is Kind.DRAFTER:
        return False
    obstacle = _obstacle(checkpoint, model, kind, sharded)
    if settings.quantize_effort == "high":
        if obstacle:
            raise StartupError(f"--quantize-effort high can't apply to {checkpoint.name}, which {obstacle}; drop it.")
        return True
    if obstacle:
        return False
    cost = _cost(checkpoint, model, settings)
    if cost:
        log.warning(
            "%s is only rounded, since calibrating it %s; --quantize-effort high insists", checkpoint.name, cost
        )
    return not cost


def calibrated_bytes(checkpoint: Checkpoint, bits: int, options: ReadOptions) -> int:
    """Return the size of the calibrated weights, with the memory that making them takes."""
    model = checkpoint.read_model(options)
    working = _working_bytes(model)
    rounding.round_to(model, rounding.mixed_formats(model, bits))
    return bytes_of(model) + working


def calibrate(checkpoint: Checkpoint, model: nn.Module, bits: int, settings: Settings, options: ReadOptions) -> bool:
    """Quantise the model in place, from its activations on the sample text.

    If that fails, raise with --quantize-effort high, and otherwise return False. The model must then be read again.
    """
    from threadpoolctl import threadpool_limits

    from warmlm.models.checkpoint.tokenizer import load_tokenizer
    from warmlm.models.quantize.forward import quantize_calibrated
    from warmlm.models.quantize.sample import sample_tokens

    log.info(
        "calibrating %s for %d bits, once; --quantize-effort none is quicker, and less exact", checkpoint.name, bits
    )
    tokenizer = load_tokenizer(checkpoint, settings)
    try:
        tokens = sample_tokens(tokenizer, _token_count(model), checkpoint.config.context_length())
        formats = rounding.mixed_formats(model, bits)
        with threadpool_limits(settings.threads or machine.cpu_count()):
            quantize_calibrated(model, formats, tokens, choose_backend(settings.device), options.between_steps)
    except (RequestError, ValueError, TypeError, AttributeError) as error:
        reason = one_line(error)
        if settings.quantize_effort == "high":
            raise StartupError(f"can't calibrate {checkpoint.name}: {reason}; drop --quantize-effort.") from None
        log.warning("%s is only rounded, since calibrating it failed: %s", checkpoint.name, reason)
        return False
    return True


def _obstacle(checkpoint: Checkpoint, model: nn.Module, kind: Kind, sharded: bool) -> str | None:
    if sharded:
        return "--workers share"
    if kind is not Kind.CHAT:
        return "is not a chat model"
    if checkpoint.format != "safetensors" or checkpoint.config.values.get("model_file"):
        return "can't be kept as a copy"
    if any(layer.weight.ndim > 2 for layer in _quantizable(model)):
        return "has experts or latent attention"
    return None


def _cost(checkpoint: Checkpoint, model: nn.Module, settings: Settings) -> str | None:
    """Return why calibration is too costly to do by default, or None."""
    is_recurrent = any(isinstance(layer, nn.Conv1d) for layer in model.modules())  # stock MLX scans very slowly
    if is_recurrent or checkpoint.parameter_count > _MOST_PARAMETERS:
        return "would take long"
    needed = fit.loaded_bytes(checkpoint, (settings.quantize or 0) + 1) + _working_bytes(model)
    if fit.room_beside(needed, settings.memory_limit, loaded=False) <= 0:
        return f"needs {fit.readable_size(needed)} of memory"
    return None


def _quantizable(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if hasattr(layer, "to_quantized")]


def _widest_input(model: nn.Module) -> int:
    return int(max(layer.weight.shape[-1] for layer in _quantizable(model)))


def _token_count(model: nn.Module) -> int:
    return min(_MOST_TOKENS, _TOKENS_A_CHANNEL * _widest_input(model))


def _working_bytes(model: nn.Module) -> int:
    """Estimate the most that calibration holds at once: a few Hessians and activations, and the largest tensor."""
    width = _widest_input(model)
    largest = int(max(layer.weight.nbytes for layer in _quantizable(model)))
    return 4 * (4 * width * width + 6 * _token_count(model) * width) + 2 * largest
