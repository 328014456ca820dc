"""Checks that the patched and the legacy paths compute the right values."""
