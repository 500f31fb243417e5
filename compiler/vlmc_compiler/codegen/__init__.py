"""Tracing, kernel calls, linking and IREE: what every back end shares."""
