"""Generators of the MLIR kernels that stand in for the ops of `vlmc_graphs.ops`."""
