from . import datasets, parts
from .distributions.matern import MaternGP
from .distributions.opflow import OpFlow, PairedOpFlow, load
from .domain.grid import Grid
from .flow.transform import OpFlowTransform
from .mcmc.settings import Sampler
from .ppl.advice import ConvergenceWarning
from .ppl.kernel import PSGLD
from .ppl.whiten import whiten
from .training.settings import PaperFlow, Training
from .verbs.calibrate import calibrate
from .verbs.check import check
from .verbs.f2id import f2id
from .verbs.find_map import find_map
from .verbs.fit import fit
from .verbs.impute import impute
from .verbs.plot import plot
from .verbs.regress import regress, regression_model
from .verbs.sample import sample

__all__ = [
    "PSGLD",
    "ConvergenceWarning",
    "Grid",
    "MaternGP",
    "OpFlow",
    "OpFlowTransform",
    "PairedOpFlow",
    "PaperFlow",
    "Sampler",
    "Training",
    "calibrate",
    "check",
    "datasets",
    "f2id",
    "find_map",
    "fit",
    "impute",
    "load",
    "parts",
    "plot",
    "regress",
    "regression_model",
    "sample",
    "whiten",
]
