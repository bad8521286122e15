"""Which functions spent the energy, from sampled stacks."""
