"""Triton kernels. Upper-case parameters are fixed at compile time, and None leaves an array out.

IREE passes a kernel's inputs, then what it updates, then its outputs, and then its integers.
"""
