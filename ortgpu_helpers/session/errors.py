"""Errors on loading, which are of ONNX Runtime's type and of ours at once."""

from functools import cache
from typing import Any

from ..graph import io


@cache
def _type_of_both(first: type[Exception], second: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _make, (first, second, super(kind, error).__reduce__()[1])  # type: ignore[arg-type]

    members = {"__module__": first.__module__, "__reduce__": reduce}
    kind = type(first.__name__, (first, second), members)
    return kind


def _make(first: Any, second: Any, args: Any) -> Exception:
    return _type_of_both(first, second)(*args)


def also(error: Exception, kind: type[Exception]) -> Exception:
    """The same error, which `except kind` catches too if Python allows it."""
    if isinstance(error, kind):
        return error
    try:
        both = _make(type(error), kind, error.__reduce__()[1])
    except TypeError:
        return error
    both.__cause__ = error.__cause__
    return both.with_traceback(error.__traceback__)


def joined(ours: Exception, theirs: Exception) -> Exception:
    """`theirs` is ORT's refusal of the model as given, and `ours` what went wrong before."""
    if isinstance(ours, io.ModelError):
        ours.args = (f"{ours} ONNX Runtime says: {one_line(theirs)}",)
    if isinstance(ours, io.ModelError | OSError):
        return also(ours, type(theirs))
    theirs.__cause__ = theirs.__cause__ or ours
    return also(theirs, type(ours))


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())
