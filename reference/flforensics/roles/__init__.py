"""The six roles, as state machines that do no I/O.

A role is handed its clock, randomness, keys and storage. Where it needs a peer, its method is a
generator that yields the requests and is sent the answers: see `exchange`. Other requests may be
handled while it waits, so a role looks at its storage again after every `yield`.
"""
