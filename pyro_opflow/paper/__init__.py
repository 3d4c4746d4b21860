"""The method as its paper gives it: two architectures, Algorithms 1 and 2, and F²ID."""
