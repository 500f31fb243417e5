"""Finds a model's files, and presents GGUF files as a transformers checkpoint.

The compiler and `verify` both start here.
"""
