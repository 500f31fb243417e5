"""Checkpoint -> trace -> StableHLO -> link kernels -> IREE -> artifact."""
