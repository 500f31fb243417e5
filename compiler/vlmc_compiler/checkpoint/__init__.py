"""Reads a checkpoint's files."""
