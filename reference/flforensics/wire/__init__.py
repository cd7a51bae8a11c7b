"""Bytes: canonical CBOR, typed structures, signatures and hashes."""
