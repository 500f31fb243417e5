"""Runs an artifact's modules on a device. Nothing else imports IREE."""
