"""Arithmetic on updates: validity, detection and averaging."""
