from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.opflow import OpFlow, load
from pyro_opflow.domain.grid import Grid
from pyro_opflow.verbs.fit import fit
