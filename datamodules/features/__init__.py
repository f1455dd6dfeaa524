"""What a feature is, and the space of rows that a model sees."""
