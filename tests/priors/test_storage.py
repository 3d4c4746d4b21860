import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import xarray as xr
from examples import QUIET, SAVED

import pyro_opflow as opflow
from pyro_opflow.priors import storage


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


def test_labels_come_back(tmp_path, untrained):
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


@pytest.mark.parametrize("name", ["levels", "sparse", "domain", "codomain"])
def test_a_prior_of_format_version_1_opens_whole(name):
    prior = opflow.load(SAVED / f"version_1_{name}.prior")
    white = torch.arange(prior.white_shape.numel()).sin().view(prior.white_shape)
    with np.load(SAVED / "version_1_values.npz") as expected:
        np.testing.assert_allclose(prior.from_white(white), expected[name], atol=1e-4)
        np.testing.assert_allclose(prior.scored(white)[1], expected[f"{name}_density"], atol=0.01)
        missed = prior.residual(prior.grid.points[:2].mean(0, keepdim=True)).stddev
        np.testing.assert_allclose(missed, expected[f"{name}_residual"], rtol=1e-4)
    assert prior.report.trained_on == 51


def test_a_version_1_prior_keeps_its_clock_its_channels_and_its_limits(tmp_path):
    opflow.load(SAVED / "version_1_clock.prior").save(tmp_path / "again")
    for prior in map(opflow.load, (SAVED / "version_1_clock.prior", tmp_path / "again")):
        white = torch.arange(8).sin().view(2, 4)
        with np.load(SAVED / "version_1_values.npz") as expected:
            np.testing.assert_allclose(prior.from_white(white), expected["clock"], atol=1e-4)
            np.testing.assert_allclose(prior.scored(white)[1], expected["clock_density"], atol=0.01)
            np.testing.assert_allclose(
                prior.residual(["07:30"]).stddev, expected["clock_residual"], rtol=1e-4
            )
        assert prior.channels == ("rain", "heat") and prior.limits.tolist() == [[0, 30]] * 2


@pytest.mark.parametrize(
    "name",
    ["levels", "rain", "bounded", "series", "log", "stations", "sea", "domain", "codomain"],
)
def test_a_prior_of_format_version_2_opens_whole(name):
    prior = opflow.load(SAVED / f"version_2_{name}.prior")
    assert prior.report.trained_on and set(prior.noise) == {0.05 if name == "levels" else 0}
    if name == "series":
        known = {"heat": [0.5, -1.0], "day": ["2020-03-01", "2020-03-02"], "kind": ["a", "b"]}
        prior = prior.series(2, known | {"curve": np.ones((2, 4))})
    white = torch.arange(prior.white_shape.numel()).sin().view(prior.white_shape)
    with np.load(SAVED / "version_2_values.npz") as expected:
        np.testing.assert_allclose(prior.from_white(white), expected[name], atol=1e-4)
        np.testing.assert_allclose(prior.scored(white)[1], expected[f"{name}_density"], atol=0.01)


def test_a_file_outlives_the_names_of_classes(learned, saved):
    for module in learned.flow.modules():
        if hasattr(module, "tag"):
            assert type(module).__name__.encode() not in saved.read_bytes()


@pytest.mark.slow
def test_a_save_that_is_killed_half_way_leaves_the_old_file(tmp_path):
    path, before = tmp_path / "prior", (SAVED / "version_1_levels.prior").read_bytes()
    path.write_bytes(before)
    # The system kills a process that writes past its limit on file sizes.
    code = """
import resource, signal, sys, torch, pyro_opflow as opflow
prior = opflow.load(sys.argv[1]).to(torch.float64)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
prior.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-Bc", code, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before
