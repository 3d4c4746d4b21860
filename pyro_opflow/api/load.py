"""Opening a saved prior."""

from os import PathLike

from pyro_opflow.covariates.encoder import Encoder
from pyro_opflow.covariates.memory import Memory
from pyro_opflow.covariates.regression import KernelRegression
from pyro_opflow.covariates.response import Context, Refiner, Response
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.flows.conditioners import Given, LevelConditioner, Summary, Unconditional
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import DenseFactor
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.gate import Gate, Gated
from pyro_opflow.flows.layers import ActNorm, Colour, Rescale, Whiten
from pyro_opflow.flows.limits import Confine, Saturate
from pyro_opflow.flows.operator import NeuralOperator
from pyro_opflow.flows.sparse import SparseFactor
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.flows.transition import Standardise, Transition
from pyro_opflow.flows.warp import Warp
from pyro_opflow.paper.fourier import FourierOperator
from pyro_opflow.paper.paired import PairedOpFlow
from pyro_opflow.paper.partitions import (
    ChannelHalves,
    Checkerboard,
    MixChannels,
    OperatorConditioner,
)
from pyro_opflow.priors import storage
from pyro_opflow.priors.opflow import OpFlow, latent_on
from pyro_opflow.priors.report import FitReport
from pyro_opflow.seeding import ordinary_tensors

# Nothing else is ever built from a file.
MODULES = (
    *(ActNorm, Colour, Confine, Coupling, Rescale, Saturate, Warp, Whiten),
    *(DenseFactor, SparseFactor),
    *(Gate, Gated, Given, LevelConditioner, NeuralOperator, Summary, Unconditional),
    *(Context, Encoder, KernelRegression, Memory, Refiner, Response, Standardise),
    *(OperatorConditioner, FourierOperator, Checkerboard, ChannelHalves, MixChannels),
)


@ordinary_tensors()
def load(path: str | PathLike) -> OpFlow:
    """Read a prior that `OpFlow.save` wrote, onto the CPU. No code in the file is run."""
    saved = storage.read(path, "prior", MODULES)
    latent = latent_on(saved["grid"], **saved["latent"], dtype=saved["dtype"])
    parts = saved["flow"]
    flow = (Flow if "levels" in parts else OpFlowTransform)(latent.packed_shape, **parts)
    report = saved["report"] and FitReport(**saved["report"])
    kernels = [Kernel(**kernel) for kernel in saved["kernels"]]
    detail = Detail(saved["grid"], kernels, *saved["scales"])
    kind = PairedOpFlow if saved["prior"] == PairedOpFlow.tag else OpFlow
    own = saved.get("transition")
    transition = own and Transition(**own | {"flow": Flow(latent.packed_shape, **own["flow"])})
    return kind.assemble(latent, flow, report, detail, transition, saved.get("noise", ()))
