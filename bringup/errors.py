"""The error that users see without a traceback, and the commonest checks of settings."""


class InputError(Exception):
    """A setting, file or request that cannot work. The message names the cause."""


def require_choice(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{key}={value} is not one of: {', '.join(choices)}")


def require_at_least(least: int, prefix: str, section: object, *names: str) -> None:
    """Settings that are None pass."""
    for name in names:
        if (value := getattr(section, name)) is not None and value < least:
            raise InputError(f"{prefix}{name}={value} must be at least {least}")
