"""The feature rules as a search uses them: compiled, and a feature at a time."""
