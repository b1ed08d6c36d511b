"""Reads the header of a GGUF file on the Hub, so that a model is judged before it is downloaded."""

import math
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from warmlm.errors import StartupError
from warmlm.models.checkpoint.gguf.blocks import BLOCK_TYPES, mlx_bytes
from warmlm.models.checkpoint.gguf.compat import standard_source
from warmlm.models.checkpoint.gguf.header import BadHeader, Header, parse_header
from warmlm.models.checkpoint.gguf.metadata import Source


def read_source(repo: str, commit: str, parts: list[RepoFile]) -> Source:
    """Return what the headers of a model's parts list."""
    headers = [_read_header(repo, commit, part) for part in parts]
    return standard_source(headers[0].metadata, {each.name: each for header in headers for each in header.tensors})


def converted_bytes(source: Source) -> int:
    """Return the size of a model's tensors in MLX's formats."""
    return sum(
        mlx_bytes(each.type, math.prod(each.shape)) if each.type in BLOCK_TYPES else each.nbytes
        for each in source.tensors.values()
    )


def _read_header(repo: str, commit: str, file: RepoFile) -> Header:
    url = hf_hub_url(repo, file.path, revision=commit)
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=build_hf_headers(), timeout=timeout, follow_redirects=True) as reply:
        hf_raise_for_status(reply)
        try:
            return parse_header(_Download(reply.iter_bytes(), file.size), Path(file.path))
        except BadHeader as error:
            raise StartupError(f"{file.path} in {repo} {error}.") from None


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
