"""From a Pyro model to a potential that `mcmc` can sample, and back to named sites."""
