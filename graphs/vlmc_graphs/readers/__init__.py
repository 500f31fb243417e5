"""Readers of the config and tensor conventions that several families share."""
