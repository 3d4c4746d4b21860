"""Function priors for Pyro, learned from examples with neural operator flows."""

import lazy_loader

# The names are in __init__.pyi. Each loads when first used, as pandas and xarray are slow to.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
