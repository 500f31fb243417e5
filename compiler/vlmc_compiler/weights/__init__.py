"""Chooses each matrix's format, then quantises, packs and writes it."""
