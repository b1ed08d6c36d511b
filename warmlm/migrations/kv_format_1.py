"""Recomputes the conversations in disk cache folders of formats 1 and 1.1.

Those files hold their tokens, but not their identity. A file names its prefix by a hash that starts from that identity,
so the order of the files is lost too. Both are inferred from the old KV, which is close to the new and depends on all
the tokens before it. No old KV is served, so a wrong guess about the order only wastes time.
"""

import hashlib
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.cache import files, folder
from warmlm.cache.identity import Identity
from warmlm.cache.rows import Rows
from warmlm.cache.tree import SNAPSHOT
from warmlm.inference.kv.arrays import from_bytes
from warmlm.inference.kv.recompute import Recomputer, Steps
from warmlm.inference.kv.state import Layout, SequenceCache
from warmlm.inference.kv.transfer import Export

_COMPARED_TOKENS = 16
_NEAREST_TOKENS = 3  # of those; a file's prefix shows most in its first tokens
_PARENTS_TRIED = 16
# Relative differences between old and new KV.
_ROUNDING = 1e-3
_SAME_WEIGHTS = 2e-3  # below this, a folder is certainly the model's
_SIMILAR_WEIGHTS = 0.08  # below this, it may be


@dataclass(eq=False)
class _File:
    listed: folder.Listed
    frame: files.Frame
    is_placed: bool = False  # whether the tokens before it are known
    parent: "_File | None" = None  # the file that holds the token before its first
    continued_at: set[int] = field(default_factory=set)  # positions at which placed files follow it

    @property
    def start(self) -> int:
        return self.listed.start

    @property
    def end(self) -> int:
        return self.start + len(self.frame.tokens)

    def conversation(self, end: int) -> list[int]:
        """Return the first `end` tokens of the conversation that this placed file is part of."""
        pieces = []
        file: _File | None = self
        while file:
            pieces.append(file.frame.tokens[: end - file.start])
            end = file.start
            file = file.parent
        return [token for piece in reversed(pieces) for token in piece]


_Siblings = list[_File]  # files that have the same prefix


class _Folder:
    """The files of one old identity, and what is known so far of their order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        found = []
        for listed in folder.list_files(path):
            with suppress(OSError, files.BadFile), files.open_file(listed.path) as (frame, _):
                if files.file_name(listed.start, frame.metadata["prefix"], frame.tokens) == listed.path.name:
                    found.append(_File(listed, frame))
        self.files = [file for file in found if file.frame.tokens != [SNAPSHOT]]
        self.snapshots = [file for file in found if file.frame.tokens == [SNAPSHOT]]
        self._ends = {file.end for file in self.files}
        by_prefix: dict[str, _Siblings] = defaultdict(list)
        for file in self.files:
            by_prefix[file.frame.metadata["prefix"]].append(file)
        self.unplaced = list(by_prefix.values())  # in order of position, so that parents are placed first

    def values_of(self, key: str) -> set[str]:
        return {file.frame.metadata.get(key, "") for file in self.files}

    def parents_of(self, siblings: _Siblings) -> list[_File]:
        """Return the files that may come before `siblings`: first those that end there, then the closest in time."""
        start = siblings[0].start
        written = min(file.listed.used for file in siblings)
        found = [file for file in self.files if file.start < start <= file.end and start not in file.continued_at]
        return sorted(found, key=lambda file: (file.end != start, abs(file.listed.used - written)))

    def place(self, siblings: _Siblings, parent: _File | None) -> _Siblings:
        self.unplaced.remove(siblings)
        if parent:
            parent.continued_at.add(siblings[0].start)
        for file in siblings:
            file.parent = parent
            file.is_placed = True
        return siblings

    def snapshots_in(self, file: _File) -> list[_File]:
        """Return the snapshots at positions within `file`, which may be of its conversation."""
        inside = [each for each in self.snapshots if file.start < each.start <= file.end]
        return [each for each in inside if each.start == file.end or each.start not in self._ends]


def migrate(recomputer: Recomputer) -> Steps[None]:
    """Recompute the model's old folders. One that may be another model's is marked as done, and is not deleted."""
    disk = recomputer.disk
    identity = disk.identity
    marker = f"upgraded-{identity.model_digest[:16]}"
    candidates = yield from recomputer.read(partial(_candidates, disk.root, identity, recomputer.runner.layout, marker))
    differences = {}
    for old in candidates:
        differences[old] = yield from _difference(recomputer, old.unplaced[0], None)
    for old in sorted(candidates, key=differences.__getitem__):
        difference = differences[old]
        # A tag is the same for a rounded and a calibrated copy, so it is proof only without --quantize.
        has_proof = bool(_tags(identity) & old.values_of("checkpoint")) and not identity.origin.quantize
        is_closest = difference == min(differences.values())
        is_similar = difference <= _SIMILAR_WEIGHTS or bool(identity.kv_bits)
        if not (has_proof or (is_closest and is_similar)):
            continue
        if not (yield from _Migration(recomputer, old, max(_ROUNDING, difference)).run()):
            continue  # the next start tries again
        if has_proof or (difference <= _SAME_WEIGHTS and old.files[0].frame.width):
            disk.on_writer(partial(disk.quota.delete_folder, old.path))
        else:
            disk.on_writer(partial((old.path / marker).touch, 0o600))


def _tags(identity: Identity) -> set[str]:
    """Return the `checkpoint` values that a header of format 1.1 may have for this model. Format 1 had none."""
    origin = identity.origin
    model = f"{origin.files} at {identity.kv_bits} bits" if identity.kv_bits else origin.files
    # In format 1.1, a CPU with AVX-512 but no VNNI ran the tier "avx2".
    backends = ["avx512", "avx2"] if identity.backend == "avx512" else [identity.backend]
    return {hashlib.sha256(repr((model, origin.quantize, name)).encode()).hexdigest()[:16] for name in backends}


def _candidates(root: Path, identity: Identity, layout: Layout, marker: str) -> list[_Folder]:
    """Return the old folders that nothing in their headers rules out for this model."""
    paths = [path for path in folder.model_folders(root) if path.parent == root and path.name.startswith("kv1-")]
    if any((path / marker).exists() for path in paths):
        return []
    # Format 1.1 ignored some models' sliding windows, and then stored a row of every layer for each token.
    widths = {layout.row_bytes, sum(shape.row_bytes for shape in layout.shapes)}
    is_possible_in_format_1 = not (identity.origin.calibrated or identity.kv_bits)
    found = []
    for old in map(_Folder, paths):
        tags = old.values_of("checkpoint") - {""}
        has_name = is_possible_in_format_1 and identity.origin.name in old.values_of("model")
        is_named = bool(_tags(identity) & tags) if tags else has_name
        if is_named and old.files[0].start == 0 and old.files[0].frame.width in widths:
            found.append(old)
    return found


@dataclass(frozen=True)
class _Migration:
    """Places and computes one folder's files, depth first, so that the state of a conversation is seldom reloaded."""

    recomputer: Recomputer
    old: _Folder
    noise: float  # the difference that the change of arithmetic makes

    def run(self) -> Steps[bool]:
        """Return True if every file whose prefix exists has been stored again."""
        is_whole = True
        placed: list[_File] = []
        while placed or self.old.unplaced:
            is_stored = False
            with self.recomputer.skipping_errors():
                if placed:
                    file = placed.pop()
                    is_stored = yield from self._compute(file)
                    placed += yield from self._place_after(file)
                else:
                    placed += yield from self._place_first()
                    is_stored = True
            is_whole = is_whole and is_stored
        return is_whole

    def _compute(self, file: _File) -> Steps[bool]:
        snapshots = self.old.snapshots_in(file)
        positions = [file.end] if _lacks_windows(file, self.recomputer) else [each.start for each in snapshots]
        is_stored = yield from self.recomputer.compute(file.conversation(file.end), positions)
        if is_stored:
            disk = self.recomputer.disk
            for each in [file, *snapshots]:
                disk.on_writer(partial(disk.quota.evict_first, each.listed.path))
        return is_stored

    def _place_after(self, file: _File) -> Steps[_Siblings]:
        """Place the files that go on from the end of `file`, if it is their likeliest parent and their KV agrees."""
        for siblings in [each for each in self.old.unplaced if each[0].start == file.end]:
            parents = self.old.parents_of(siblings)
            if parents[:1] != [file]:
                continue
            if len(parents) == 1 or (yield from _difference(self.recomputer, siblings, file)) <= 2 * self.noise:
                return self.old.place(siblings, file)
        return []

    def _place_first(self) -> Steps[_Siblings]:
        """Place the unplaced files with the lowest position, after the parent that explains their KV best."""
        siblings = self.old.unplaced[0]
        parents = [file for file in self.old.parents_of(siblings) if file.is_placed][:_PARENTS_TRIED]
        if siblings[0].start and not parents:  # their prefix has been evicted
            self.old.unplaced.remove(siblings)
            return []
        differences: dict[_File, float] = {}
        for parent in parents if len(parents) > 1 else ():
            with self.recomputer.skipping_errors():
                differences[parent] = yield from _difference(self.recomputer, siblings, parent)
            if differences.get(parent, math.inf) <= 2 * self.noise:
                break
        return self.old.place(siblings, min(parents, key=lambda each: differences.get(each, math.inf), default=None))


def _difference(recomputer: Recomputer, siblings: _Siblings, parent: _File | None) -> Steps[float]:
    """Return how far the siblings' stored KV is from the KV that they get after `parent`."""
    file = max(siblings, key=lambda each: len(recomputer.computable(each.frame.tokens)))
    before = parent.conversation(file.start) if parent else []
    tokens = recomputer.computable(before + file.frame.tokens[:_COMPARED_TOKENS])[len(before) :]
    if not file.frame.width:  # a model without full attention
        return 0.0
    stored = yield from recomputer.read(partial(_read_rows, file, len(tokens)))
    if stored is None or not tokens:
        return _SIMILAR_WEIGHTS  # neither a match nor ruled out
    computed = _compute_rows(recomputer, (yield from recomputer.advance(before)), file, tokens)
    yield True
    differences = _row_differences(stored, computed, recomputer.runner.layout)
    # For a folder the median counts, since rounding alone may send one token to another expert.
    return float(np.mean(differences[:_NEAREST_TOKENS]) if parent else np.median(differences))


def _lacks_windows(file: _File, recomputer: Recomputer) -> bool:
    """Return whether the file was written as if every layer had full attention, and so without snapshots."""
    return file.frame.width != recomputer.runner.layout.row_bytes


def _read_rows(file: _File, count: int) -> Rows | None:
    with suppress(OSError, files.BadFile), files.open_file(file.listed.path) as (frame, stream):
        return np.frombuffer(stream.read(count * frame.width), np.uint8).reshape(count, file.frame.width)
    return None


def _compute_rows(recomputer: Recomputer, state: SequenceCache, file: _File, tokens: list[int]) -> Rows:
    """Return the rows that `tokens` get after `state`, in the file's layout. The state is left as it was."""
    mark = state.mark()
    recomputer.runner.prefill(state, tokens)
    layers = [layer for layer in state.layers if layer.shape.heads] if _lacks_windows(file, recomputer) else state.full
    export = Export(state)
    rows = export.rows_of(layers, mark.length, state.length)
    export.finish()
    state.rewind(mark.length, mark)
    return rows


def _row_differences(old: Rows, new: Rows, layout: Layout) -> NDArray[np.float32]:
    """Return each row's relative difference. For quantised KV, it is the share of the bytes that differ."""
    if any(shape.is_quantized for shape in layout.shapes):
        return np.asarray(np.mean(old != new, axis=1))
    dtype = next(shape.dtype for shape in layout.shapes if shape.heads)
    # Format 1 does not name its back end, and the back ends differ in their 16-bit type.
    old_types = [mx.float16, mx.bfloat16] if dtype.size == 2 else [dtype]
    new_values = _floats(new, dtype)
    with np.errstate(all="ignore"):
        errors = [np.linalg.norm(_floats(old, each) - new_values, axis=1) for each in old_types]
        differences = np.fmin.reduce(errors) / np.linalg.norm(new_values, axis=1)
    return np.asarray(np.nan_to_num(differences, nan=1.0))


def _floats(rows: Rows, dtype: mx.Dtype) -> NDArray[np.float32]:
    return np.asarray(from_bytes(rows, dtype).astype(mx.float32))
