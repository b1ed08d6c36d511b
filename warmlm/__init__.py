"""A small, fast LLM server on MLX. These names, the command line and the HTTP routes are its public surface."""

from importlib import import_module
from typing import TYPE_CHECKING

from warmlm.errors import RequestError, StartupError
from warmlm.version import VERSION

if TYPE_CHECKING:
    from warmlm.library.model import Model
    from warmlm.library.replies import AsyncStream, Reply, Stream

__version__ = VERSION
__all__ = ["AsyncStream", "Model", "Reply", "RequestError", "StartupError", "Stream"]

# The module in `warmlm.library` of each name that is imported at its first use, so that the commands start quickly.
_IN_LIBRARY = {"Model": "model", "AsyncStream": "replies", "Reply": "replies", "Stream": "replies"}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _IN_LIBRARY:
            raise AttributeError(f"module 'warmlm' has no attribute {name!r}")
        return getattr(import_module(f"warmlm.library.{_IN_LIBRARY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
