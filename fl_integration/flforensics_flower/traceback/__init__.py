"""`flf traceback`: from inputs that a model gets wrong to the clients that taught it so."""
