"""The population Langevin sampler, and its bridge to Pyro models."""
