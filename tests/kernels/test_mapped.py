"""Packed weights in a mapped file: reuse, sharing, damage, and disks that won't take them."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.switch_layers import SwitchLinear
from support.engines import TIERS, backend, needs_kernels

from warmlm.kernels import mapped
from warmlm.kernels.backend import WeightsKey, native
from warmlm.kernels.layers import repack
from warmlm.kernels.mapped_files import read_origin
from warmlm.origin import Origin

pytestmark = needs_kernels


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        mx.random.seed(seed)
        self.first = nn.QuantizedLinear(64, 128, bits=3)
        self.experts = SwitchLinear(128, 64, 4).to_quantized(32, 4, "mxfp4")
        self.last = nn.QuantizedLinear(64, 10, bits=3)

    def answer(self):
        return np.array(self.last(self.experts(self.first(mx.ones((1, 1, 64))), mx.arange(4))))


def load(key, seed=0, between_steps=lambda: None):
    model = Model(seed)
    repack(model, backend(TIERS[0]).tier, lambda: None, between_steps, key)
    return model


@pytest.fixture
def key(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "SMALLEST_FILE", 0)
    return WeightsKey(tmp_path / "cache" / "packed", "digest", Origin("\N{OTTER}" * 999, "a" * 64, "b" * 64, 4, True))


def test_a_second_load_shares_the_first_ones_file_and_gives_the_same_bits(key):
    first = load(key)
    (path,) = key.folder.iterdir()
    inode = path.stat().st_ino
    second = load(key)
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    assert sorted(fields[1] for fields in mappings if int(fields[4]) == inode) == ["r--s", "rw-s"]
    assert np.array_equal(first.answer(), load(None).answer())
    assert np.array_equal(second.answer(), first.answer())


@pytest.mark.parametrize("damage", ["first byte", "middle byte", "checksum", "truncated", "empty"])
def test_a_damaged_file_is_packed_again(key, damage, caplog):
    expected = load(key).answer()
    (path,) = key.folder.iterdir()
    whole = path.read_bytes()
    broken = bytearray(whole[: {"truncated": 5000, "empty": 0}.get(damage)])
    place = {"first byte": 0, "middle byte": len(whole) // 2, "checksum": -9}.get(damage)
    if place is not None:
        broken[place] ^= 1
    path.chmod(0o600)
    path.write_bytes(broken)
    assert np.array_equal(load(key).answer(), expected)
    assert "or damaged" in caplog.text
    assert path.read_bytes() == whole


def test_other_weights_under_the_same_key_replace_the_file_and_leave_its_users_alone(key):
    old = load(key)
    expected = old.answer()
    assert np.array_equal(load(key, seed=1).answer(), load(None, seed=1).answer())
    assert np.array_equal(old.answer(), expected)


def test_the_file_that_was_used_longest_ago_makes_room(key, monkeypatch):
    monkeypatch.setattr(mapped, "MOST_FILES", 2)
    load(key)
    (first,) = key.folder.iterdir()
    load(WeightsKey(key.folder, "second"))
    (second,) = set(key.folder.iterdir()) - {first}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    (key.folder / "notes.txt").touch()
    load(key)
    load(WeightsKey(key.folder, "third"))
    assert (first.exists(), second.exists(), len(list(key.folder.iterdir()))) == (True, False, 3)


def test_a_file_is_read_only_and_says_what_it_was_packed_from(key):
    load(key)
    (path,) = key.folder.iterdir()
    assert path.stat().st_mode & 0o777 == 0o400
    assert read_origin(path) == replace(key.origin, name=key.origin.name[:250])


def test_a_file_with_no_header_goes_when_another_is_written(key):
    key.folder.mkdir(parents=True)
    headless = key.folder / f"{'0' * 32}.packed"
    headless.write_bytes(bytes(range(256)) * 20)
    load(key)
    assert not headless.exists()


def test_an_interrupted_load_leaves_no_file(key):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(key, between_steps=interrupt)
    assert not list(key.folder.iterdir())


@pytest.mark.parametrize("trouble", ["full", "no folder"])
def test_weights_stay_in_memory_if_the_disk_will_not_take_them(key, trouble, monkeypatch, caplog):
    if trouble == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        key.folder.parent.touch()
    assert np.array_equal(load(key).answer(), load(None).answer())
    assert "can't keep the packed weights" in caplog.text


def test_a_small_model_writes_nothing(tmp_path):
    load(WeightsKey(tmp_path / "packed", "digest"))
    assert not list(tmp_path.iterdir())


def test_a_file_in_another_layout_is_packed_again(key, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mapped.PackedFile, "_layout_checksum", lambda _: bytes(8))
        load(key)
    (path,) = key.folder.iterdir()
    load(key)
    assert not path.read_bytes().endswith(bytes(8))


def test_a_later_load_reads_no_original_matrix(key, tmp_path):
    original = tmp_path / "original"
    np.arange(64 * 32, dtype=np.float32).tofile(original)

    def answer():
        layer = nn.Linear(32, 64, bias=False)
        layer.weight = native().file_bytes(bytes(original), 0, 64, 4 * 32).view(mx.float32)
        repack(layer, backend(TIERS[0]).tier, lambda: None, key=replace(key, origin=None))
        return layer(mx.ones((1, 32))).tolist()

    expected = answer()
    original.unlink()
    assert answer() == expected
