"""Errors that we expect. Anything else that is raised is our own bug."""


class ForensicsError(Exception):
    """Its message is written for the user."""


class InputError(ForensicsError):
    """A file, option or value cannot be used."""


def install_line(extra: str) -> str:
    """Pip adds an extra to the installed release, wherever that came from."""
    return f"pip install 'fl-forensics[{extra}]'"


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} needs more packages: {install_line(extra)}")


class DecodeError(InputError):
    """Bytes are not the canonical encoding of what was expected."""


class LimitError(DecodeError):
    """Input exceeds a limit that bounds the time or memory needed to read it."""


class StoreError(ForensicsError):
    """Durable storage failed; the transaction left nothing behind."""


class UnreachableError(ForensicsError):
    """A peer gave no usable answer. The same request may succeed later."""
