"""Threat models, attacks, and the one judge of their results."""
