"""A run written straight from the specification, in which any one thing can be changed.

It borrows the reference's record types to make bytes. It never asks a role or the auditor what
follows from them: each vector states that itself.
"""
