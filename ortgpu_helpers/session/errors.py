"""Takes an error of ours and one of ONNX Runtime's (ORT's), and gives one that is of both types.

A program written for ORT catches ORT's types, such as `InvalidProtobuf`. Ours name the fault.
"""

from functools import cache
from typing import Any

from ..graph import io


@cache
def _type_of_both(first: type[Exception], second: type[Exception]) -> type[Exception]:
    """Return a subclass of both, which has the name of the first and can be pickled."""

    def reduce(error: Exception) -> tuple[Any, ...]:
        return _make, (first, second, super(kind, error).__reduce__()[1])  # type: ignore[arg-type]

    members = {"__module__": first.__module__, "__reduce__": reduce}
    kind = type(first.__name__, (first, second), members)
    return kind


def _make(first: Any, second: Any, args: Any) -> Exception:
    return _type_of_both(first, second)(*args)


def also(error: Exception, kind: type[Exception]) -> Exception:
    """Return the same error so that `except kind` catches it too, if the two types can mix."""
    if isinstance(error, kind):
        return error
    try:
        both = _make(type(error), kind, error.__reduce__()[1])
    except TypeError:
        return error
    both.__cause__ = error.__cause__
    return both.with_traceback(error.__traceback__)


def joined(ours: Exception, theirs: Exception) -> Exception:
    """Return one error for a model that neither we nor ORT could load.

    `theirs` is ORT's refusal of the model as given, and `ours` is what went wrong before that. Ours
    leads if it names a fault in the model or its files.
    """
    if isinstance(ours, io.ModelError):
        ours.args = (f"{ours} ONNX Runtime says: {one_line(theirs)}",)
    if isinstance(ours, io.ModelError | OSError):
        return also(ours, type(theirs))
    theirs.__cause__ = theirs.__cause__ or ours
    return also(theirs, type(ours))


def one_line(error: Exception) -> str:
    """Return an error's message without its line breaks."""
    return " ".join(str(error).split())
