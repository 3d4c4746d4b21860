import numpy as np
import pandas as pd
import pytest
import torch
from scipy.interpolate import RegularGridInterpolator

from pyro_opflow import Grid, MaternGP
from pyro_opflow.domains.ordering import Ordering, levels


def prior_on(grid, **options):
    return MaternGP(
        grid, [np.ptp(axis) / 3 for axis in grid.coords], 0.5, dtype=torch.float64, **options
    )


@pytest.mark.parametrize("seed", range(9))
def test_at_matches_scipy_on_uneven_and_descending_axes(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 7, seed % 3 + 1)
    axes = [np.sort(rng.normal(size=n))[:: rng.choice([1, -1])] for n in sizes]
    prior = prior_on(Grid.from_coords(*axes), channels=2)
    u, x = prior.sample((3, 1)), np.stack([rng.uniform(a.min(), a.max(), 5) for a in axes], 1)
    expected = RegularGridInterpolator(axes, u.movedim((0, 1, 2), (-3, -2, -1)).numpy())(x)
    np.testing.assert_allclose(prior.at(u, x), np.moveaxis(expected, 0, -1), atol=1e-12)


def test_at_interpolates_reaches_the_end_and_names_the_domain_beyond_it():
    prior = MaternGP(Grid(3, [(0.1, 0.7)], names=["depth"]), 1.0, 0.5)
    u = torch.tensor([1.0, 3.0, -7.3])
    assert prior.at(u, [0.25]).item() == pytest.approx(2.0)
    assert prior.at(u, [0.7]) == u[-1]
    assert prior.at(u, torch.tensor([0.7])).item() == pytest.approx(-7.3)
    for outside in 0.701, 0.0, np.nan, np.inf:
        with pytest.raises(ValueError, match=r"point 1 .* 'depth' runs from 0\.1 to 0\.7"):
            prior.at(u, [0.2, outside])


def test_at_is_differentiable_in_both_and_can_be_mapped():
    prior = prior_on(Grid((4, 5)))
    u, x = prior.sample((3,)).requires_grad_(), torch.rand(3, 6, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(prior.at, (u, x[0]))
    looped = torch.stack([prior.at(*pair) for pair in zip(u, x, strict=True)])
    torch.testing.assert_close(torch.vmap(prior.at)(u, x), looped)
    assert torch.vmap(prior.at)(u, x + 1).isnan().all()


@pytest.mark.parametrize("channels", [None, 2])
def test_index_reads_each_point_from_its_own_function(channels):
    prior = prior_on(Grid(5), channels=channels)
    u, x, index = prior.sample((4, 3)), [0.1, 0.9, 0.5, 0.5], [2, 0, 1, 2]
    expected = torch.cat([prior.at(u[:, i], [p]) for p, i in zip(x, index, strict=True)], -1)
    torch.testing.assert_close(prior.at(u, x, index=index), expected)
    for wrong in [0, 0, 0, 3], [0, 0, 0, -1], [0, 0, 0, 0.5], [0]:
        with pytest.raises(ValueError, match="index must"):
            prior.at(u, x, index=wrong)


def test_time_axes_take_times_in_any_zone():
    times = pd.date_range("2024-03-01", periods=3, freq="D", tz="UTC")
    prior, u = prior_on(Grid.from_coords(times)), [0.0, 24.0, 48.0]
    in_paris = pd.Series(pd.to_datetime(["2024-03-01 07:00"]).tz_localize("Europe/Paris"))
    assert prior.at(u, in_paris).item() == pytest.approx(6)
    assert prior.at(u, times[-1]).item() == 48
    with pytest.raises(ValueError, match="must hold datetimes"):
        prior.at(u, [1.0])


def test_table_columns_are_matched_to_axes_by_name():
    prior = prior_on(Grid((2, 2), names=["lat", "lon"]))
    assert prior.at([[0, 1], [2, 3]], pd.DataFrame({"lon": [1], "lat": [0]})).item() == 1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Grid((1,)), "at least 2"),
        (lambda: Grid((2.5,)), "whole number"),
        (lambda: Grid((2, 2, 2, 2)), "one to three axes"),
        (lambda: Grid((4,), [(1, 0)]), "low < high"),
        (lambda: Grid((4, 4), [(0, 1)]), "each of 2 axes"),
        (lambda: Grid((4, 4), names=["a", "a"]), "different names"),
        (lambda: Grid.from_coords([0, 2, 1]), "in order"),
        (lambda: Grid.from_coords([0, 1, 1]), "distinct"),
        (lambda: Grid.from_coords([0, np.nan]), "finite"),
        (lambda: Grid.from_coords(["a", "b"]), "real numbers"),
        (lambda: prior_on(Grid((4, 4))).residual([0.5, 0.5]), r"shape \(m, 2\)"),
    ],
)
def test_bad_grids_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_levels_cover_the_order_once():
    for size in range(2, 70):
        assert [i for level in levels(size) for i in range(size)[level]] == list(range(size))
        assert all(level.stop > level.start for level in levels(size))
    assert Ordering(Grid(9), 1).coarse_to_fine(9).tolist() == [4, 0, 8, 2, 6, 1, 3, 5, 7]
