"""The paper's networks, data, training and attacks (sections 4.1 and 4.2)."""
