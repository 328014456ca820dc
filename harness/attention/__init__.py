"""Transformed attention: NumPy references, the evaluation against exact attention, and quality in a real model."""
