"""Picks the loader for a model."""

import logging
from dataclasses import replace
from typing import Any

from warmlm.inference.device import limit_memory
from warmlm.inference.loaders.base import Loader
from warmlm.inference.loaders.decode import DecodeLoader, TensorParallelLoader
from warmlm.inference.loaders.diffusion import DiffusionLoader
from warmlm.inference.loaders.encoder import EmbeddingLoader, RerankLoader
from warmlm.inference.loaders.outside import OutsideLoader
from warmlm.kernels.backend import choose_backend
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.load import refuse_unservable
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_LOADERS: dict[Kind, type[Loader[Any]]] = {
    Kind.CHAT: DecodeLoader,
    Kind.DIFFUSION: DiffusionLoader,
    Kind.EMBEDDER: EmbeddingLoader,
    Kind.RERANKER: RerankLoader,
}


def choose_loader(settings: Settings, checkpoint: Checkpoint, kind: Kind) -> Loader[Any]:
    """Return the loader that makes the checkpoint do this kind of job."""
    backend = choose_backend(settings.device)
    if settings.sock:
        return OutsideLoader(settings, checkpoint, backend)
    refuse_unservable(checkpoint, settings, kind)
    if backend.advice:
        log.warning("running on stock MLX, which is many times slower: %s", backend.advice)
    settings = replace(settings, memory_limit=limit_memory(backend, settings.memory_limit))
    if settings.workers and kind is Kind.CHAT:
        return TensorParallelLoader(settings, checkpoint, backend)
    return _LOADERS[kind](settings, checkpoint, backend)
