"""Function priors for Pyro, learned from examples with neural operator flows."""

from pyro_opflow import datasets
from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.opflow import OpFlow, load
from pyro_opflow.domain.grid import Grid
from pyro_opflow.flow.transform import OpFlowTransform
from pyro_opflow.inference.advice import ConvergenceWarning
from pyro_opflow.inference.kernel import PSGLD
from pyro_opflow.inference.reparam import whiten
from pyro_opflow.inference.settings import Sampler
from pyro_opflow.verbs.calibrate import calibrate
from pyro_opflow.verbs.check import check
from pyro_opflow.verbs.fit import fit
from pyro_opflow.verbs.impute import impute
from pyro_opflow.verbs.plot import plot
from pyro_opflow.verbs.regress import regress, regression_model
from pyro_opflow.verbs.sample import sample

__all__ = [
    "PSGLD",
    "ConvergenceWarning",
    "Grid",
    "MaternGP",
    "OpFlow",
    "OpFlowTransform",
    "Sampler",
    "calibrate",
    "check",
    "datasets",
    "fit",
    "impute",
    "load",
    "plot",
    "regress",
    "regression_model",
    "sample",
    "whiten",
]
