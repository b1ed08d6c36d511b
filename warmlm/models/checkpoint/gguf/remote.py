"""Reads the header of a GGUF file on a server, so that a model is judged before it is downloaded."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import get_session, hf_raise_for_status  # type: ignore[attr-defined]

from warmlm.kernels.backend import Backend
from warmlm.kernels.experts.size import NO_EXPERTS, Experts
from warmlm.models.checkpoint.gguf.blocks import BLOCK_TYPES, mlx_bytes
from warmlm.models.checkpoint.gguf.compat import standard_source
from warmlm.models.checkpoint.gguf.header import Header, parse_header
from warmlm.models.checkpoint.gguf.metadata import Source


def fetch_source(sizes: Mapping[str, int], http_headers: dict[str, str]) -> Source:
    """Return what the headers of a model's parts list, or raise `BadHeader`. `sizes` has each part's, by its URL."""
    headers = [_fetch_header(url, size, http_headers) for url, size in sizes.items()]
    return standard_source(headers[0].metadata, {each.name: each for header in headers for each in header.tensors})


def bytes_once_loaded(source: Source, file_bytes: int, backend: Backend) -> int:
    """Our kernels read the blocks as they are. MLX's formats take up to twice the room."""
    if backend.tier:
        return file_bytes
    return sum(
        mlx_bytes(each.type, math.prod(each.shape)) if each.type in BLOCK_TYPES else each.nbytes
        for each in source.tensors.values()
    )


def experts_of(source: Source, weight_bytes: int) -> Experts:
    """Return the experts' part of a model that takes `weight_bytes` once loaded."""
    stacks = [each for name, each in source.tensors.items() if name.endswith("_exps.weight") and each.nbytes]
    chosen = source.keys.get("expert_used_count")
    if not stacks or not isinstance(chosen, int):
        return NO_EXPERTS
    share = sum(each.nbytes for each in stacks) / sum(each.nbytes for each in source.tensors.values())
    blocks = {each.name.rsplit(".", 2)[0] for each in stacks}
    return Experts(int(share * weight_bytes), len(blocks), max(1, chosen) / stacks[0].shape[0])


def _fetch_header(url: str, size: int, http_headers: dict[str, str]) -> Header:
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=http_headers, timeout=timeout, follow_redirects=True) as reply:
        hf_raise_for_status(reply)
        return parse_header(_Download(reply.iter_bytes(), size), Path())


class _Download:
    """A file's bytes, which arrive only as far as they are read."""

    def __init__(self, chunks: Iterator[bytes], size: int) -> None:
        self._chunks = chunks
        self._size = size
        self._arrived = bytearray()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        while len(self._arrived) < span.stop:
            chunk = next(self._chunks, None)
            if chunk is None:
                raise OSError("the connection closed inside the header")
            self._arrived += chunk
        return bytes(self._arrived[span])
