"""Markov chain Monte Carlo on a standard normal times a likelihood. It knows nothing of Pyro."""
