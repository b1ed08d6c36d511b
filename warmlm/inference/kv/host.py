"""The caches that a plan reads and writes in place, in host memory."""

import mmap
from typing import Any

import mlx.core as mx
import numpy as np

from warmlm.cache.rows import Rows, allocate
from warmlm.inference.kv.attention import KVLayer

_GROWTH = 256  # slots


class HostKVLayer(KVLayer):
    """For a plan, which writes f16 in place. The buffers are numpy's, and a page is free until it is written."""

    @property
    def token_bytes(self) -> int:
        return self.shape.row_bytes

    @property
    def spare_bytes(self) -> int:
        return 2 * self.shape.heads * mmap.PAGESIZE

    def visible(self) -> tuple[mx.array, mx.array]:
        keys, values = super().visible()
        return keys.view(mx.float16), values.view(mx.float16)

    def _slots_for(self, needed: int) -> int:
        return needed + max(needed // 2, _GROWTH)

    def _allocate(self, slots: int, size: int) -> Any:
        heads = self.shape.heads
        return allocate(heads * slots, 2 * size, touch=False).view(np.uint16).reshape(1, heads, slots, size)

    def _to_bytes(self, part: Any) -> Rows:
        return part.view(np.uint8)  # type: ignore[no-any-return]

    def _from_bytes(self, data: Rows) -> Any:
        return data.view(np.uint16)
