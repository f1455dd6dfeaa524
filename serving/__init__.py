"""Trained detectors at work, outside a training run."""
