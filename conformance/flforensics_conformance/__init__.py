"""Conformance vectors, their generator, and a runner for any implementation."""
