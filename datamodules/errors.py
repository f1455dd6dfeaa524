"""The error for a user's mistake."""


class InputError(ValueError):
    """A file or setting is wrong. The message is one line that names the cause and the way out."""
