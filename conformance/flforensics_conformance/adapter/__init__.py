"""The reference behind the conformance protocol. It holds no protocol logic of its own."""
