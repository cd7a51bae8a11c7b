"""The generative adversary: mutations that are derived from the schema, and two oracles."""
