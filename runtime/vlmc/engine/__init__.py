"""Continuous batching: scheduling, caches, sampling and streaming text."""
