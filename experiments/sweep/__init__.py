"""`redoubt sweep`: fit and test a grid of settings over several seeds."""

from experiments.sweep.command import sweep
from experiments.sweep.ensemble import predict

__all__ = ["predict", "sweep"]
