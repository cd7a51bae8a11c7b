"""Letting a client's operator choose which app bundles may run beside the client's key.

`flower-supernode --trusted-entities` unpacks a bundle only if a listed key has signed its SHA-256.
An approval here is such a signature, by a key that is made for one bundle and never stored. So
each line of the list admits exactly one bundle, and there is no signing key to guard or revoke.
"""
