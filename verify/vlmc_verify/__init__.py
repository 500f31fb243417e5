"""Compares an artifact with transformers. It shares no model code with the compiler."""
