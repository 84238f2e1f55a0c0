"""Our errors. Each is also the built-in type that the stock classes raise for the same mistake."""


class SafeVecError(Exception):
    """The base of every error that safevec itself raises."""

    __module__ = "safevec"  # It pickles under this name.


class BadValueError(SafeVecError, ValueError):
    """An argument, or something an environment returned, has a wrong value or shape."""


class BadTypeError(SafeVecError, TypeError):
    """An argument, or something an environment returned, is the wrong kind of thing."""


class MisuseError(SafeVecError, RuntimeError):
    """A call came out of order, or after ``close``."""
