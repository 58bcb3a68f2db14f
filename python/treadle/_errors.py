"""The errors. The native module raises these classes too."""


class Error(Exception):
    """The base of every error that Treadle raises."""

    #: Where the error lies, if it has a place in a spec or in a traced function.
    file: str | None = None
    line: int | None = None
    column: int | None = None


class SpecError(Error):
    """A spec's text or constants are wrong."""


class ArgumentError(Error, ValueError):
    """A call's arguments are wrong. Nothing was launched."""


class UnsupportedError(Error, NotImplementedError):
    """The request makes sense, but this target or path cannot honour it."""


class DeviceError(Error, RuntimeError):
    """The driver is missing or failed, or the simulator found a fault."""


class FileError(Error, OSError):
    """A file is missing, damaged or cannot be written."""


class InternalError(Error):
    """A fault in Treadle itself."""
