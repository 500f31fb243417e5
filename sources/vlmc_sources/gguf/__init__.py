"""Reads a text GGUF and its mmproj under transformers' names and settings."""
