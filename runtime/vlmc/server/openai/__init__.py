"""Translates OpenAI's API to and from the engine's requests."""
