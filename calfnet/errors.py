"""The one exception that commands show as a message rather than a traceback."""


class CalfnetError(Exception):
    """A fault that the user can mend. The message says what was found, where, and what to do."""
