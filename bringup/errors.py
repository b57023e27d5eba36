"""The error that users see without a traceback."""


class InputError(Exception):
    """A setting, file or request that cannot work. The message names the cause."""
