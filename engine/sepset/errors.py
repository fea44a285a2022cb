"""The exceptions that Sepset raises."""

from typing import Any


class SepsetError(Exception):
    """The base class of all exceptions that Sepset raises."""


class ModelError(SepsetError, ValueError):
    """A model, a factor or a conditional distribution is malformed."""


class EvidenceError(SepsetError, ValueError):
    """A query, its evidence or its frame is invalid for the model."""


class UnknownName(EvidenceError, KeyError):
    """The model has no such variable or label.

    It is also a `KeyError`, so that results behave as mappings.
    """

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message


class ImpossibleEvidence(SepsetError):
    """The evidence has probability zero, so the posterior is undefined."""


class TooCostly(SepsetError):
    """No plan for the query satisfies the memory and time limits."""


class Unsupported(SepsetError):
    """No backend, learner or format supports the request."""


class InvalidArgument(Unsupported, ValueError):
    """An argument or option is unknown, has an invalid value, or conflicts with another."""


class NotConverged(SepsetError):
    """An estimate did not reach its tolerance.

    Parameters
    ----------
    message : str
        The error message.
    partial : object, optional
        The unconverged result.

    Attributes
    ----------
    partial : object or None
        The unconverged result, if there is one.
    """

    def __init__(self, message: str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = partial


class FormatError(SepsetError, ValueError):
    """A file cannot be parsed, or a model cannot be written in the requested format."""
