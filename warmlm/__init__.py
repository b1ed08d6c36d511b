"""A small, fast LLM server on MLX. These names, the command line and the HTTP routes are its public surface."""

from warmlm.errors import RequestError, StartupError
from warmlm.model import Model
from warmlm.replies import AsyncStream, Reply, Stream
from warmlm.version import VERSION

__version__ = VERSION
__all__ = ["AsyncStream", "Model", "Reply", "RequestError", "StartupError", "Stream"]
