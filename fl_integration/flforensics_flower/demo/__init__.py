"""`flf demo`: train under Flower, then audit the honest evidence and a tampered copy."""
