"""The mathematics of the games, on tensors and arrays alone."""
