import errno
import os

import pandas as pd
import pytest
import safetensors.torch
import torch
import xarray as xr
from examples import QUIET

import pyro_opflow as opflow
from pyro_opflow.priors import storage
from pyro_opflow.training.levels import Levels


@pytest.fixture
def saved(learned, tmp_path):
    learned.save(tmp_path / "prior")
    return tmp_path / "prior"


def test_a_prior_comes_back_whole_without_touching_the_random_state(learned, saved):
    state = torch.get_rng_state()
    loaded = opflow.load(saved)
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.grid, loaded.report, loaded.dtype) == (
        learned.grid,
        learned.report,
        learned.dtype,
    )
    ours, theirs = loaded.transform.state_dict(), learned.transform.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert not any(weight.requires_grad for weight in loaded.transform.parameters())


def test_labels_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Levels, "learn", lambda *_: None)
    coords = {"kind": ['a"b', "ü"], "time": pd.date_range("2020", periods=4, freq="1001ns")}
    data = xr.DataArray(torch.randn(30, 2, 4).numpy(), coords, ("n", "kind", "time"))
    prior = opflow.fit(data, **QUIET)
    prior.save(tmp_path / "prior")
    loaded = opflow.load(tmp_path / "prior")
    assert (loaded.grid, loaded.channels) == (prior.grid, ('a"b', "ü"))


def test_any_damage_is_noticed(saved):
    whole = saved.read_bytes()
    for place in torch.randint(len(whole), (30,)).tolist():
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in whole[:place], flipped:
            saved.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|not a prior|version"):
                opflow.load(saved)


def test_foreign_newer_and_missing_files_are_named(learned, tmp_path, monkeypatch):
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError):
        opflow.load(path)
    torch.save(learned.transform.state_dict(), path)
    with pytest.raises(ValueError, match="not a saved prior"):
        opflow.load(path)
    safetensors.torch.save_file({"a": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a prior saved by"):
        opflow.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 99)
        learned.save(path)
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        opflow.load(path)


def test_a_failed_save_leaves_the_old_file(learned, saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        learned.to(torch.float64).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
