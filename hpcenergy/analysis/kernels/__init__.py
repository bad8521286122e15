"""A GPU's energy by the kernels that CUPTI traced on it. docs/kernels.md has the method."""
