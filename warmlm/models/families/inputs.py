"""Attention for an encoder's inputs, which share a pass one after another and with no padding."""

from itertools import groupby

import mlx.core as mx
import numpy as np

from warmlm.models.families.layers import Attend, Ints


def within_inputs(positions: Ints, attend: Attend) -> Attend:
    """Return an attention that stays within each input. `attend` gets adjacent inputs of one length as a batch."""
    lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions)).tolist()
    groups = [(len(list(same)), length) for length, same in groupby(lengths)]

    def attend_by_group(layer: int, *parts: mx.array) -> mx.array:
        by_token = [part.swapaxes(1, 2)[0] for part in parts]
        outputs = []
        start = 0
        for count, length in groups:
            end = start + count * length
            batched = (mx.unflatten(part[start:end], 0, (count, length)).swapaxes(1, 2) for part in by_token)
            outputs.append(attend(layer, *batched).swapaxes(1, 2).flatten(0, 1))
            start = end
        return mx.concatenate(outputs)[None].swapaxes(1, 2)

    return attend_by_group
