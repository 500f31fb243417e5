"""Turns messages into token ids, image spans and positions."""
