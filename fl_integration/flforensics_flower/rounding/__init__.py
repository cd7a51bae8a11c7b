"""How far an honest server's output can be from the replay of one of Flower's strategies."""
