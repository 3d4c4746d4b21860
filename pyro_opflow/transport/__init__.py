"""Transport maps: changes of coordinates under which a posterior is close to a standard normal.

Each conditions a site's prior on Gaussian readings that stand in for the rest of the model. Its
Jacobian enters the density, so a poor map costs time and never accuracy.
"""
