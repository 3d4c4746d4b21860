"""Effect handlers that run a surveyed model at given values."""

import contextlib
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_opflow.distributions.errors import CorrelatedNormal
from pyro_opflow.distributions.prior import FunctionPrior, white_log_prob
from pyro_opflow.inference.scoring import innermost, is_masked, score, support_of, unmasked
from pyro_opflow.inference.sites import ModelError, Survey

# For each subsampled plate, the indices to read and a weight for each.
Batch = dict[str, tuple[Tensor, Tensor]]


class Replay(Messenger):
    """Feeds subsampled plates from `batch`, and leaves latent and given sites to subclasses."""

    def __init__(self, survey: Survey, batch: Batch) -> None:
        super().__init__()
        self.survey, self.batch = survey, batch

    def latent(self, msg: Any) -> Tensor:
        raise NotImplementedError

    def given(self, msg: Any) -> None:
        pass

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if name in self.batch:
                msg["value"] = self.batch[name][0]
        elif msg["value"] is not None:
            self.given(msg)
        elif name in self.survey.latents:
            msg["value"] = self.latent(msg)
        else:
            raise ModelError(f"latent site {name!r} must appear in every run of the model")

    def log_prob(self, msg: Any) -> Tensor:
        log_prob = score(msg["fn"], msg["value"], msg["is_observed"])
        for frame in msg["cond_indep_stack"]:
            if frame.name in self.batch:
                log_prob = log_prob * self.batch[frame.name][1].reshape(-1, *[1] * (-frame.dim - 1))
        return scale_and_mask(log_prob, msg["scale"], msg["mask"])


class LogJoint(Replay):
    """Sets the latent sites from a walker's coordinates, and adds up the `excess`.

    The excess is the log joint density less the standard normal's. A function prior is the image
    of that normal, so it adds nothing: no log-determinant enters. For the survey's `flows`,
    `position` holds that image already.
    """

    def __init__(self, survey: Survey, batch: Batch, position: Tensor) -> None:
        super().__init__(survey, batch)
        self.position = position
        self.excess = position[0].double() * 0
        self.values: dict[str, Tensor] = {}

    @property
    def record(self) -> Tensor:
        return self.survey.pack(self.values)

    def latent(self, msg: Any) -> Tensor:
        fn, latent = msg["fn"], self.survey.latents[msg["name"]]
        white = self.position.gather(0, latent.index.flatten()).reshape(latent.index.shape)
        white = white.to(latent.loc)
        if msg["name"].endswith("_unobserved"):
            # Pyro's `obs_mask` masks the entries that it leaves unused, which would let them drift.
            msg["mask"] = None
        if isinstance(prior := innermost(fn), FunctionPrior):
            msg["value"] = self._function(msg["name"], prior, white)
            plain = not isinstance(msg["scale"], Tensor) and msg["scale"] == 1
            if not plain or msg["mask"] is not None or is_masked(fn):
                self._add(self.log_prob(msg), -prior.log_prob(msg["value"]))
        else:
            bijection, free = biject_to(support_of(fn)), latent.loc + latent.scale * white
            msg["value"] = bijection(free)
            log_det = bijection.log_abs_det_jacobian(free, msg["value"])
            self._add(self.log_prob(msg), *self._change_of_variables(log_det, white))
        self.values[msg["name"]] = msg["value"]
        return msg["value"]

    def given(self, msg: Any) -> None:
        self.values[msg["name"]] = msg["value"]
        self._add(self.log_prob(msg))

    def _function(self, name: str, prior: FunctionPrior, white: Tensor) -> Tensor:
        return white if name in self.survey.flows else prior.from_white(white)

    def _change_of_variables(self, log_det: Tensor, white: Tensor) -> list[Tensor]:
        return [log_det, -white_log_prob(white[..., None])]

    def _add(self, *terms: Tensor) -> None:
        for term in terms:
            self.excess = self.excess + term.sum(dtype=torch.float64).to(self.excess)


class LogDensity(LogJoint):
    """Adds up the log joint density of the sites' own values, whatever their coordinates."""

    def _function(self, name: str, prior: FunctionPrior, white: Tensor) -> Tensor:
        self._add(prior.log_prob_at(white))
        return prior.from_white(white)

    def _change_of_variables(self, log_det: Tensor, white: Tensor) -> list[Tensor]:
        return []


class Termwise(LogJoint):
    """Keeps, as its record, each term of the excess."""

    def __init__(self, survey: Survey, batch: Batch, position: Tensor) -> None:
        super().__init__(survey, batch, position)
        self.terms = [self.excess[None]]

    @property
    def record(self) -> Tensor:
        return torch.cat(self.terms)

    def _add(self, *terms: Tensor) -> None:
        super()._add(*terms)
        self.terms += [term.reshape(-1).to(self.terms[0]) for term in terms]


class LogLikelihood(LogJoint):
    """Takes a walker's record in place of its coordinates, and adds up the given sites alone."""

    def latent(self, msg: Any) -> Tensor:
        self.values[msg["name"]] = self.survey.unpack(self.position)[msg["name"]]
        return self.values[msg["name"]]


class Pointwise(Replay):
    """Replays a draw, and notes each observation, its log likelihood and a prediction of it."""

    def __init__(self, survey: Survey, batch: Batch, values: dict[str, Tensor]) -> None:
        super().__init__(survey, batch)
        self.values = values
        self.notes: dict[tuple[str, str], Tensor] = {}

    def latent(self, msg: Any) -> Tensor:
        return self.values[msg["name"]]

    def given(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if name not in self.survey.observed:
            return
        log_prob = self.log_prob(msg)
        shape = log_prob.shape
        if isinstance(fn, CorrelatedNormal):
            log_prob = fn.given_the_rest(msg["value"])
        self.notes["log_likelihood", name] = log_prob
        self.notes["observed_data", name] = msg["value"].expand(shape + fn.event_shape)
        self.notes["counted", name] = (
            unmasked(fn, msg["mask"]).to(log_prob.device).expand(log_prob.shape)
        )
        with contextlib.suppress(NotImplementedError):  # A likelihood need not be able to draw.
            self.notes["posterior_predictive", name] = fn.expand(shape).sample()


class Locate(Replay):
    """Finds the coordinates of Pyro's unconstrained `values`."""

    def __init__(self, survey: Survey, values: dict[str, Tensor], position: Tensor) -> None:
        super().__init__(survey, {})
        self.values, self.position = values, position.clone()

    def latent(self, msg: Any) -> Tensor:
        name, fn, prior = msg["name"], msg["fn"], innermost(msg["fn"])
        latent, bijection = self.survey.latents[name], biject_to(support_of(fn))
        if isinstance(prior, FunctionPrior) and prior.white_shape != prior.event_shape:
            raise ModelError(f"initial_params cannot place {name!r}, which is half of a pair")
        if name not in self.values or self.values[name].shape != latent.index.shape:
            raise ModelError(f"initial_params needs {name!r}, of shape {tuple(latent.index.shape)}")
        value = bijection(free := self.values[name].to(latent.loc))
        white = (free - latent.loc) / latent.scale
        if isinstance(prior, FunctionPrior):
            white = prior.to_white(value)[0]
        self.position[latent.index] = white.detach().to(self.position)
        return value
