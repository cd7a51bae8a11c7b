"""A simulated federation, with faults and adversaries, around the reference's own roles."""
