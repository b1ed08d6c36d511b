"""A loader turns one checkpoint into a loaded model and its engine, once. There is one for each kind of model."""

from typing import Any

from warmlm.inference.loaders.base import Loader
from warmlm.inference.loaders.decode import DecodeLoader, TensorParallelLoader
from warmlm.inference.loaders.diffusion import DiffusionLoader
from warmlm.inference.loaders.encoder import EmbeddingLoader, RerankLoader
from warmlm.inference.loaders.outside import OutsideLoader
from warmlm.inference.spec import ModelSpec
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind

_LOADERS: dict[Kind, type[Loader[Any]]] = {
    Kind.CHAT: DecodeLoader,
    Kind.DIFFUSION: DiffusionLoader,
    Kind.EMBEDDER: EmbeddingLoader,
    Kind.RERANKER: RerankLoader,
}


def open_loader(spec: ModelSpec, opened: Checkpoint | None) -> Loader[Any]:
    """Return a loader of the model's files as they are now. This reads files, so it is not for the inference thread."""
    checkpoint = opened if opened and not opened.stamp.changed() else spec.open()
    kind = spec.kind_of(checkpoint)
    if spec.settings.sock:
        return OutsideLoader(spec, checkpoint)
    if spec.settings.workers and kind is Kind.CHAT:
        return TensorParallelLoader(spec, checkpoint)
    return _LOADERS[kind](spec, checkpoint)
