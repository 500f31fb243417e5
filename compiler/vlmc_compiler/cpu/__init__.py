"""The CPU back end: a lowering of each op, its kernels and the instruction sets."""
