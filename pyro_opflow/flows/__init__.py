"""The invertible layers from a latent function to data."""
