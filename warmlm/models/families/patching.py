"""Changes how a module of mlx-lm's computes, and keeps its attributes and the names of its weights."""

from mlx import nn


def mix_in(module: nn.Module, mixin: type) -> None:
    """Put `mixin` before the module's own class, whose methods it reaches through `super()`."""
    own = type(module)
    module.__class__ = type(own.__name__, (mixin, own), {"__module__": own.__module__})


def modules_with(model: nn.Module, attribute: str) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, attribute)]
