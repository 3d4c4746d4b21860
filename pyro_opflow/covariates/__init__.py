"""How a prior follows its covariates: from their values to a mean, a spread and a code."""
