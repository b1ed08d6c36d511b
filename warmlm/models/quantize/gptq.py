"""Quantises one matrix to MLX's affine format, so that it changes the layer's outputs as little as it can.

First each group's scale and bias are searched for, with each input channel weighted by its activations. Then the
columns are rounded one at a time, and each makes up for the errors of those before it (GPTQ, with the most active
columns first).
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]
_Number = TypeVar("_Number", bound=np.generic)

_CLIPPINGS = (-0.1, 0.3, 0.7)  # in levels. Each is tried at each end of a group's range
_SHRINKAGE = 1.5  # added to the Hessian's diagonal, as a part of it. A few thousand tokens give noisy correlations
_FLOOR = 1e-3  # likewise, as a part of the diagonal's mean, for the channels that the text never used
_BLOCK = 256  # columns whose corrections, or whose part of a factorisation, are one matrix product
_INNER_BLOCK = 16  # likewise, for the corrections within a block
_TRANSPOSED_ROWS = 64  # moved at once, which stay in the CPU's cache
_SEARCH_VALUES = 2**17  # searched at once, which stay in the CPU's cache


@dataclass(frozen=True)
class Statistics:
    """The statistics of a layer's inputs on the calibration text."""

    importance: Floats  # each channel's mean square
    order: NDArray[np.int64]  # the channels, from the most important
    feedback: Floats  # [later, earlier], in that order: how much of an earlier column's error a later one takes over


@dataclass(frozen=True)
class Grid:
    """The levels that a matrix is rounded to. A weight becomes `code * scale + bias`, by its group's scale and bias."""

    scales: Floats  # [row, group]
    biases: Floats
    top: int  # the largest code

    def values(self, codes: Codes) -> Floats:
        grouped = codes.reshape(*self.scales.shape, -1) * self.scales[..., None]
        grouped += self.biases[..., None]
        return grouped.reshape(codes.shape)

    def nearest(self, weight: Floats) -> Codes:
        grouped = weight.reshape(*self.scales.shape, -1)
        codes = _codes(grouped, self.scales[..., None], self.biases[..., None], self.top)
        return codes.astype(np.uint8).reshape(weight.shape)


def statistics_of(inputs: Floats, between_blocks: Callable[[], object]) -> Statistics:
    """`inputs` has one row for each token."""
    importance = np.einsum("tc,tc->c", inputs, inputs) / len(inputs)
    importance += _FLOOR * importance.mean() + np.finfo(np.float32).tiny
    order = np.argsort(-importance)
    # The Cholesky factor of the reversed Hessian gives the feedback with no inverse. A unit diagonal keeps it exact.
    backwards = order[::-1]
    spread = np.sqrt(importance[backwards])
    scaled = _transposed(inputs)[backwards]
    scaled /= spread[:, None] * np.float32(np.sqrt(len(inputs)))
    factor = _hessian_factor(scaled, between_blocks)
    factor *= spread
    factor /= factor.diagonal().copy()[:, None]
    return Statistics(importance, order, np.ascontiguousarray(factor[::-1, ::-1]))


def _hessian_factor(channels: Floats, between_blocks: Callable[[], object]) -> Floats:
    """Return the upper Cholesky factor of the channels' Hessian, whose diagonal is 1 plus the shrinkage.

    It goes a block of rows at a time, so that nearly all the work is numpy's matrix products in f32. numpy's own
    factorisation works in f64, and MLX's is a hundred times slower on Linux.
    """
    factor = np.zeros((len(channels), len(channels)), np.float32)
    for start in range(0, len(channels), _BLOCK):
        block = slice(start, start + _BLOCK)
        rows = channels[block] @ channels[start:].T
        np.fill_diagonal(rows, 1 + _SHRINKAGE)
        rows -= factor[:start, block].T @ factor[:start, start:]
        corner = np.linalg.cholesky(rows[:, : len(rows)])
        factor[block, start:] = np.linalg.inv(corner) @ rows
        between_blocks()
    return factor


def _transposed(matrix: NDArray[_Number]) -> NDArray[_Number]:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _TRANSPOSED_ROWS):
        rows = slice(start, start + _TRANSPOSED_ROWS)
        result[:, rows] = matrix[rows].T
    return result


def search_grid(
    weight: Floats, importance: Floats, bits: int, group_size: int, as_stored: Callable[[Floats], Floats]
) -> Grid:
    """Return the grid with the least weighted error. `as_stored` rounds scales and biases as saving them will."""
    top = 2**bits - 1
    groups = weight.reshape(len(weight), -1, group_size)
    emphasis = importance.reshape(-1, group_size)
    emphasis = emphasis / emphasis.sum(axis=1, keepdims=True)
    rows = max(1, _SEARCH_VALUES // weight.shape[1])
    found = [_search(groups[start : start + rows], emphasis, top) for start in range(0, len(groups), rows)]
    scales, biases = (as_stored(np.concatenate(parts)) for parts in zip(*found, strict=True))
    return Grid(scales, biases, top)


def round_with_feedback(
    weight: Floats, grid: Grid, statistics: Statistics, between_blocks: Callable[[], object]
) -> Codes:
    """Return the codes of a matrix, chosen so that the errors of its columns cancel on inputs like the sample's."""
    order = statistics.order
    feedback = statistics.feedback
    group_of = order // (weight.shape[1] // grid.scales.shape[1])
    scales = np.ascontiguousarray(grid.scales.T)
    biases = np.ascontiguousarray(grid.biases.T)
    errors = _transposed(weight)[order]  # each column holds its weights until it is rounded, and then its error
    codes = np.empty(errors.shape, np.uint8)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = errors[block] + feedback[block, :start] @ errors[:start]
        for column, target in enumerate(targets, start):
            recent = column - column % _INNER_BLOCK
            if column == recent:
                inner = slice(column, column + _INNER_BLOCK)
                targets[column - start :][:_INNER_BLOCK] += feedback[inner, start:column] @ errors[start:column]
            # `@` would wake numpy's threads for each column, which takes very long on a busy machine.
            target += np.einsum("c,cr->r", feedback[column, recent:column], errors[recent:column])
            scale = scales[group_of[column]]
            bias = biases[group_of[column]]
            chosen = _codes(target, scale, bias, grid.top)
            codes[order[column]] = chosen
            errors[column] -= chosen * scale + bias
        between_blocks()
    return _transposed(codes)


def _search(groups: Floats, emphasis: Floats, top: int) -> tuple[Floats, Floats]:
    """Try each clipping, and refit its scale and bias to the codes that it gave, by weighted least squares."""

    def mean(values: Floats) -> Floats:
        weighted: Floats = np.einsum("rgv,gv->rg", values, emphasis)
        return weighted

    low = groups.min(axis=2)
    high = groups.max(axis=2)
    best_scales = np.where(high > low, (high - low) / top, np.float32(1))
    best_biases = low.copy()
    best_gains = np.zeros_like(low)
    levels = (groups - low[..., None]) / best_scales[..., None]
    center = mean(groups)
    deviations = (groups - center[..., None]) * emphasis
    for below, above in product(_CLIPPINGS, repeat=2):
        codes = levels - below
        codes *= top / (top - below - above)
        np.rint(codes, out=codes).clip(0, top, out=codes)
        code_mean = mean(codes)
        codes -= code_mean[..., None]
        covariance = np.einsum("rgv,rgv->rg", codes, deviations)
        scales = covariance / np.maximum(mean(np.square(codes, out=codes)), 1e-6)
        gains = scales * covariance  # by how much the fit lowers the squared error
        better = gains > best_gains
        np.copyto(best_scales, scales, where=better)
        np.copyto(best_biases, center - scales * code_mean, where=better)
        np.copyto(best_gains, gains, where=better)
    return best_scales, best_biases


def _codes(values: Floats, scales: Floats, biases: Floats, top: int) -> Floats:
    codes = values - biases
    codes /= scales
    np.rint(codes, out=codes)
    return codes.clip(0, top, out=codes)
