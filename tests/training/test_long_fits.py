"""Checkpoints, time limits, interrupts, streams and several processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from examples import HOURS, QUIET, SAVED, regimes
from torch.utils.data import Dataset, TensorDataset

import pyro_opflow as opflow
from pyro_opflow import Training
from pyro_opflow.data import stream
from pyro_opflow.data.source import Source
from pyro_opflow.training import levels, loop
from pyro_opflow.training.prepare import prepare
from pyro_opflow.training.progress import Progress

DATA = regimes(400)[:, 3:6]
SCRIPT = """
import os, sys, torch, pyro_opflow as opflow
from examples import QUIET, regimes
from pyro_opflow.training import checkpoint, gating, levels, relevance, responding
from pyro_opflow.domains import kernels
gating.COUNTS, relevance.STEPS, kernels.SMOOTHNESSES = (2,), 5, (1.5,)
levels.MAX_STEPS, checkpoint.SECONDS_BETWEEN_WRITES = 100, 0
data = regimes(400)[:, 3:6]
"""
SCRIPT_ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
SMALL = opflow.PaperFlow("domain", 2, 4, 2, warm_up=50, fine_tuning=25, wasserstein=0, rate=0.01)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(levels, "MAX_STEPS", 100)


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.log_prob(DATA), second.log_prob(DATA), atol=tolerance, rtol=0)


def count_rounds(monkeypatch, interrupt_at=None):
    rounds, take_round = [], loop._Descent.take_round

    def counted(*arguments):
        rounds.append(take_round(*arguments))
        if len(rounds) == interrupt_at:
            raise KeyboardInterrupt
        return rounds[-1]

    monkeypatch.setattr(loop._Descent, "take_round", counted)
    return rounds


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_prior(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint"
    dying = f"""{SCRIPT}
write = checkpoint.Checkpoint.write
def fatal(own):
    write(own)
    if own.states.get("level 1", {{}}).get("step") == 50:
        os.kill(os.getpid(), 9)
checkpoint.Checkpoint.write = fatal
opflow.fit(data, training=opflow.Training(checkpoint=sys.argv[1]), **QUIET)
"""
    killed = subprocess.run([sys.executable, "-c", dying, path], env=SCRIPT_ENVIRONMENT)
    assert killed.returncode == -signal.SIGKILL
    rounds = count_rounds(monkeypatch)
    resumed = opflow.fit(DATA, training=Training(checkpoint=path), progress=False)
    left = len(rounds)
    assert_same(resumed, opflow.fit(DATA, **QUIET), 1e-4)
    assert len(rounds) - left == left + 6
    before = path.read_bytes()
    for data, seed in (DATA + 1, 0), (DATA, 1):
        with pytest.raises(ValueError, match="other data, settings or seed"):
            opflow.fit(data, training=Training(checkpoint=path), seed=seed)
    assert path.read_bytes() == before


def test_a_checkpoint_is_refused_on_a_grid_with_other_inner_points(tmp_path):
    training = Training(checkpoint=tmp_path / "checkpoint")
    opflow.fit(DATA, opflow.Grid.from_coords([0, 1, 5]), training=training, **QUIET)
    with pytest.raises(ValueError, match="checkpoint of a fit with other"):
        opflow.fit(DATA, opflow.Grid.from_coords([0, 3, 5]), training=training, **QUIET)


def test_a_checkpoint_never_replaces_another_file(tmp_path, learned):
    learned.save(tmp_path / "prior")
    with pytest.raises(ValueError, match="not a checkpoint"):
        opflow.fit(DATA, training=Training(checkpoint=tmp_path / "prior"))


def test_a_checkpoint_of_format_version_1_is_refused_by_name_and_left_as_it_is(tmp_path):
    path, before = tmp_path / "old", (SAVED / "version_1.checkpoint").read_bytes()
    path.write_bytes(before)
    with pytest.raises(ValueError, match="checkpoint of format version 1"):
        opflow.fit(DATA, training=Training(checkpoint=path))
    assert path.read_bytes() == before


@pytest.mark.parametrize("partition", ["levels", SMALL])
def test_the_progress_bar_rises_through_the_whole_fit(monkeypatch, capsys, partition):
    shares, reach = [], Progress.reach

    def noted(own, share):
        shares.append(own.start + share * own.width)
        reach(own, share)

    monkeypatch.setattr(Progress, "reach", noted)
    monkeypatch.setattr(levels, "MAX_STEPS", 25)
    opflow.fit(DATA, partition=partition, seed=0)
    assert np.diff([0, *shares]).min() > -1e-9 and np.diff([0, *shares, 1]).max() < 0.5
    assert shares[-1] <= 1 + 1e-9 and "100%" in capsys.readouterr().err


def test_an_interrupt_returns_the_best_prior_so_far(monkeypatch):
    count_rounds(monkeypatch, interrupt_at=7)
    with pytest.warns(UserWarning, match="ended by an interrupt"):
        prior = opflow.fit(DATA, **QUIET)
    assert prior.report.gain > 2 * prior.report.gain_error


@pytest.mark.parametrize("partition", ["levels", SMALL])
def test_a_fit_with_no_time_is_finished_later(tmp_path, partition):
    options, path = {"partition": partition, **QUIET}, tmp_path / "checkpoint"
    with pytest.warns(UserWarning, match="ended by its time limit"):
        early = opflow.fit(DATA, training=Training(seconds=1e-6, checkpoint=path), **options)
    later = opflow.fit(DATA, training=Training(checkpoint=path), **options)
    assert early.report.flow < later.report.flow
    assert_same(later, opflow.fit(DATA, **options))


@pytest.mark.slow
def test_two_processes_learn_what_one_does(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""{SCRIPT}
torch.distributed.init_process_group("gloo")
options = {{"training": opflow.Training(distributed=True), "dtype": torch.float64, **QUIET}}
for name, partition in ("levels", "levels"), ("paper", opflow.{SMALL}):
    prior = opflow.fit(data, partition=partition, **options)
    prior.save(f"{{sys.argv[1]}}/{{name}}{{torch.distributed.get_rank()}}")
responding.MAX_STEPS = levels.MAX_STEPS = 25
prior = opflow.fit(data[:, :2], covariates={{"end": data[:, 2]}}, **options).given(end=0.3)
prior.save(f"{{sys.argv[1]}}/given{{torch.distributed.get_rank()}}")
torch.distributed.destroy_process_group()
""")
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    command = [*torchrun, "--nproc-per-node=2", script, tmp_path]
    subprocess.run(command, env=SCRIPT_ENVIRONMENT, check=True, timeout=200)
    for name, partition in ("levels", "levels"), ("paper", SMALL):
        first, second = (opflow.load(tmp_path / f"{name}{rank}") for rank in range(2))
        assert_same(first, second)
        assert_same(
            first, opflow.fit(DATA, partition=partition, dtype=torch.float64, **QUIET), 1e-6
        )
    given = (opflow.load(tmp_path / f"given{rank}").log_prob(DATA[:, :2]) for rank in range(2))
    assert torch.equal(*given)
    with pytest.raises(ValueError, match="init_process_group"):
        opflow.fit(DATA, training=Training(distributed=True))


def test_a_memory_map_or_a_dataset_that_fits_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(levels, "MAX_STEPS", 25)
    np.save(tmp_path / "data.npy", DATA)
    expected = opflow.fit(DATA, **QUIET)
    for source in np.load(tmp_path / "data.npy", "r"), TensorDataset(torch.tensor(DATA)):
        assert_same(opflow.fit(source, **QUIET), expected)


class Archive(Dataset):
    def __init__(self, values):
        self.values, self.read = values, []

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        self.read.append(row)
        return self.values[row]


@pytest.mark.slow
def test_a_larger_one_streams_and_keeps_held_out_groups_apart(monkeypatch):
    monkeypatch.setattr(stream, "RESIDENT_VALUES", 300 * 12)
    archive, groups = Archive(regimes(3000)), np.arange(3000) // 150
    archive.values[::50, 4] = np.nan
    prior = opflow.fit(archive, HOURS, groups=groups, **QUIET)
    first, later = archive.read[1:301], archive.read[301:]
    assert len(later) == 300 * 7 and len(set(later)) > 1200
    held_out = set(groups[first]) - set(groups[later])
    assert np.isin(groups[first], list(held_out)).sum() == prior.report.held_out
    assert prior.report.trained_on == 3000 - 150 * len(held_out)
    assert prior.report.gain > 1


def test_a_stream_holds_no_copy_of_a_held_out_example(monkeypatch):
    monkeypatch.setattr(stream, "RESIDENT_VALUES", 200 * 3)
    source = Source(Archive(np.tile(DATA, (3, 1))), None, None, None, 0)
    examples = prepare(source, source.limits, torch.float32, warps=True)
    fresh, held_out = examples.more(150)[0], examples.values[examples.held_out]
    assert 100 < len(fresh) < 150 and not torch.isin(fresh[:, 0], held_out[:, 0]).any()
    prior = opflow.fit(Archive(DATA), partition=SMALL, **QUIET)
    assert prior.report.trained_on + prior.report.held_out == len(DATA)
