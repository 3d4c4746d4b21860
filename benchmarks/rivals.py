"""Gaussian rivals for the real-data benchmark, and the score."""

from itertools import product

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.stats import multivariate_normal


def crps(draws, truth):
    """For each value: the distance to the truth, less half that between two different draws."""
    ordered, count = np.sort(draws, axis=0), len(draws)
    below = np.arange(1, count)
    between = (below * (count - below)) @ np.diff(ordered, axis=0) / (count * (count - 1))
    return np.abs(draws - truth).mean(0) - between


class Gaussians:
    """A mixture, each part with a covariance ``root.T @ root``."""

    def __init__(self, weights, means, roots):
        self.parts = list(zip(weights, means, roots, strict=True))
        self.rng = np.random.default_rng(0)

    def draw(self, gappy, noise, count):
        seen, logs, draws = ~np.isnan(gappy), [], []
        grams = [r[:, seen].T @ r[:, seen] + noise**2 * np.eye(seen.sum()) for *_, r in self.parts]
        for (weight, mean, _), gram in zip(self.parts, grams, strict=True):
            fit = multivariate_normal(mean[seen], gram).logpdf(gappy[seen]) if seen.any() else 0
            logs.append(np.log(weight) + fit)
        chances = np.exp(logs - np.max(logs))
        sizes = self.rng.multinomial(count, chances / chances.sum())
        for (_, mean, root), gram, size in zip(self.parts, grams, sizes, strict=True):
            white = self.rng.normal(size=(size, len(root)))
            read = (
                mean[seen] + white @ root[:, seen] + self.rng.normal(0, noise, (size, seen.sum()))
            )
            white += np.linalg.solve(gram, (gappy[seen] - read).T).T @ root[:, seen].T
            draws.append(mean + white @ root)
        return np.concatenate(draws)


class Clusters(Gaussians):
    """One Gaussian for each k-means cluster, with `shrink` of its covariance from elsewhere.

    That is the covariance of all clusters or, given the functions' `shape`, the cluster's own sds
    with a correlation that depends on the lag alone.
    """

    def __init__(self, data, count, shrink, shape=None):
        labels = kmeans2(data, count, minit="++", seed=0)[1]
        members = [data[labels == label] for label in np.unique(labels)]
        spreads = [own - own.mean(0) for own in members]
        everyone = np.concatenate(spreads)
        shared = _stationary_root(everyone, shape) if shape else _root(everyone)
        roots = []
        for own in spreads:
            sd = np.sqrt(((own**2).sum(0) + everyone.var(0)) / (len(own) + 1)) if shape else 1
            roots.append(
                np.concatenate([_root(own) * (1 - shrink) ** 0.5, shared * sd * shrink**0.5])
            )
        super().__init__(list(map(len, members)), [own.mean(0) for own in members], roots)


def _root(centred):
    return np.linalg.qr(centred, "r") / len(centred) ** 0.5


def _stationary_root(centred, shape):
    scores = (centred / centred.std(0).clip(1e-9)).reshape(-1, *shape)
    padded, axes = [2 * n for n in shape], range(-len(shape), 0)
    power = (np.abs(np.fft.rfftn(scores, padded, axes)) ** 2).mean(0)
    by_lag, index = np.fft.irfftn(power, padded, axes), np.indices(shape).reshape(len(shape), -1)
    correlation = by_lag[tuple(index[:, :, None] - index[:, None])] / by_lag.flat[0]
    return np.linalg.cholesky(correlation + 1e-8 * np.eye(len(correlation))).T


def sparse_fpca(data):
    """PACE (Yao, Müller and Wang, 2005), tuned by cross-validation; and its noise."""
    fold, losses = np.arange(len(data)) % 5, {}
    for setting in product((0.05, 0.1, 0.2, 0.4), (1, 2, 3, 4)):
        losses[setting] = 0
        for number in range(5):
            mean, root, noise = _pace(data[fold != number], *setting)
            for row in data[fold == number]:
                seen = ~np.isnan(row)
                gram = root[:, seen].T @ root[:, seen] + noise**2 * np.eye(seen.sum())
                misfit = row[seen] - mean[seen]
                losses[setting] += (
                    misfit @ np.linalg.solve(gram, misfit) + np.linalg.slogdet(gram)[1]
                )
    mean, root, noise = _pace(data, *min(losses, key=losses.get))
    return Gaussians([1], [mean], [root]), noise


def _pace(data, bandwidth, components):
    """Local linear smoothing of the readings, and of their products off the diagonal."""
    seen, x = ~np.isnan(data), np.linspace(0, 1, data.shape[1])
    offsets = x - x[:, None]
    near = [np.exp(-((offsets / bandwidth) ** 2) / 2) * offsets**power for power in range(3)]
    normal = np.array([[near[i + j] @ seen.sum(0) for j in range(2)] for i in range(2)])
    totals = np.array([near[i] @ np.nansum(data, 0) for i in range(2)])
    mean = np.linalg.solve(normal.T, totals.T[..., None])[:, 0, 0]
    misfit, apart = np.nan_to_num(data - mean), 1 - np.eye(len(x))
    counts, sums, terms = (
        seen.T @ (1.0 * seen) * apart,
        misfit.T @ misfit * apart,
        [(0, 0), (1, 0), (0, 1)],
    )
    normal = np.array([[near[a + c] @ counts @ near[b + d].T for c, d in terms] for a, b in terms])
    totals = np.array([near[a] @ sums @ near[b].T for a, b in terms])
    variances, shapes = np.linalg.eigh(np.linalg.solve(normal.T, totals.T[..., None])[..., 0, 0])
    root = (shapes * np.sqrt(variances.clip(0))).T[-components:]
    rest = (misfit**2 - (root**2).sum(0))[seen].mean()
    return mean, root, np.sqrt(max(rest, 1e-4))
