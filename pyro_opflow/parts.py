"""The pieces of a flow, for assembling your own and handing it to `OpFlowTransform`."""

from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.layers import ActNorm, Layer
from pyro_opflow.paper.fourier import FourierOperator, SpectralConvolution
from pyro_opflow.paper.partitions import ChannelHalves, Checkerboard, operator_coupling

__all__ = [
    "ActNorm",
    "ChannelHalves",
    "Checkerboard",
    "Coupling",
    "FourierOperator",
    "Layer",
    "SpectralConvolution",
    "operator_coupling",
]
