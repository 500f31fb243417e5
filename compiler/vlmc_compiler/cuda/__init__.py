"""The back end for NVIDIA GPUs: Triton kernels, and the lowering that launches them."""
