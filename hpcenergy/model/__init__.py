"""The vocabulary that every layer shares. Nothing is imported here, so that the sampler stays light."""
