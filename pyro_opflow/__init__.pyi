from . import datasets, parts
from .api.calibrate import calibrate
from .api.check import check
from .api.effect import effect
from .api.evidence import log_evidence
from .api.fill import fill
from .api.find_map import find_map
from .api.fit import fit
from .api.impute import impute
from .api.load import load
from .api.plot import plot
from .api.regress import regress, regression_model
from .api.sample import sample
from .api.surprise import SurpriseWarning
from .data.averages import Averages
from .data.log import Log
from .data.points import Times
from .domains.grid import Grid
from .domains.points import Points
from .flows.transform import OpFlowTransform
from .mcmc.settings import Sampler
from .paper.f2id import f2id
from .paper.paired import PairedOpFlow
from .paper.settings import PaperFlow
from .ppl.advice import ConvergenceWarning
from .ppl.kernel import PSGLD
from .ppl.whiten import whiten
from .priors.matern import MaternGP
from .priors.opflow import OpFlow
from .training.settings import Training

__all__ = [
    "PSGLD",
    "Averages",
    "ConvergenceWarning",
    "Grid",
    "Log",
    "MaternGP",
    "OpFlow",
    "OpFlowTransform",
    "PairedOpFlow",
    "PaperFlow",
    "Points",
    "Sampler",
    "SurpriseWarning",
    "Times",
    "Training",
    "calibrate",
    "check",
    "datasets",
    "effect",
    "f2id",
    "fill",
    "find_map",
    "fit",
    "impute",
    "load",
    "log_evidence",
    "parts",
    "plot",
    "regress",
    "regression_model",
    "sample",
    "whiten",
]
