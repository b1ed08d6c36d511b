"""A small, fast LLM server on MLX. These names, the command line and the HTTP routes are its public surface."""

from warmlm.errors import RequestError, StartupError
from warmlm.library.model import Model
from warmlm.library.replies import AsyncStream, Reply, Stream
from warmlm.version import VERSION

__version__ = VERSION
__all__ = ["AsyncStream", "Model", "Reply", "RequestError", "StartupError", "Stream"]
