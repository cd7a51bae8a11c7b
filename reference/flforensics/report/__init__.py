"""Results and evidence, written for people."""
