"""Durable storage, keys and the federation folder."""
