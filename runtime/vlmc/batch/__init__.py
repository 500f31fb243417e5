"""Runs one job over many inputs, into a JSONL file that survives a kill."""
