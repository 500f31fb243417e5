"""Measures a decoder on its own answers, to choose each matrix's bits and guide its rounding."""
