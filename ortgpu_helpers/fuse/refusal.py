"""Typed reasons why a loop does not fuse, and the one function that puts them into words.

Code that cannot take a loop raises a `Refusal`. Code that has to react reads its `kind`. Only
`format_refusals` makes the text for reports, which is one clause for each reason:

    Conv 'mix': each element sums more than 64 terms, or an unknown number: leave the loop ...
    \\_ node _/  \\_______________________ detail _______________________/  \\___ hint ___ ...
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, unique
from types import MappingProxyType
from typing import Self, TypeAlias

import onnx_ir as ir

from ..symbolic import Int, Shape
from .ir.program import NotFusable

_MAX_CLAUSES = 12  # In one report. More would bury the first ones, which often cause the rest.

Labels: TypeAlias = Mapping[str, str]
"""What the user's model calls each size, by the name of our symbol for it."""
_NO_LABELS: Labels = MappingProxyType({})


@unique
class Kind(Enum):
    """The sorts of refusal. The value of each is the hint that tells a user what to do.

    `INVALID` blames the model or its inputs. Every other kind is a limit of this compiler.
    """

    INVALID = "check what it is given, as ONNX does not allow that"

    UNKNOWN_OPERATOR = "move it out of the loop, or write it with operators that do"
    UNUSUAL_FORM = "write it with plainer operators"
    LARGE_LAYER = "leave the loop unfused, as ORT's own kernel should be faster"
    SEEDED = "remove the seed, or pass the draws in as an input"
    TRAINING = "export the model for inference"
    OLD_OPSET = "convert the model with onnx.version_converter"
    INSIDE_FUNCTION = "write it as a Loop"

    ELEMENT_TYPE = "cast it outside the loop"
    UNDECLARED_TYPE = "declare it, as onnx.shape_inference does"
    SEQUENCE = "stack it into one tensor, or collect it as a scan output"
    SPARSE = "store it as a dense tensor"

    DATA_DEPENDENT = "pad to a fixed size and mask with Where"
    NOT_CONSTANT = "make it a constant, or an input's size"
    CHANGING_SHAPE = "keep it at its largest size, and write into it at an index"
    CHANGING_RANK = "give it its later rank before the loop"
    BRANCH_SHAPES = "pad both to one shape"
    IMPLICIT_SQUEEZE = "name the axes to squeeze"
    INNER_SCAN_OUTPUT = "write into a buffer of fixed size instead"

    LARGE_LOOP = "cut it into several loops"
    LONG_AXIS = "cut that axis into shorter ones"


@dataclass(frozen=True)
class Name:
    """Text that comes from the user's model, such as a node's name. It prints in quotes."""

    text: str | None
    op_type: str = ""
    """For a node, its operator. It prints before the text, or alone if the node has no name."""

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        return cls(node.name, node.op_type)

    def __str__(self) -> str:
        if not self.op_type:
            return repr(self.text)
        return f"{self.op_type} {self.text!r}" if self.text else self.op_type


Argument: TypeAlias = Name | Int | Shape


@dataclass(unsafe_hash=True)  # Not frozen, because Python assigns to an exception's traceback.
class Refusal(NotFusable):
    """One reason why a loop does not fuse."""

    kind: Kind
    detail: str
    """What is wrong. If there are `arguments`, it has a `{}` for each."""
    arguments: tuple[Argument, ...] = ()
    """Names and symbolic sizes stay values, so that they can be folded and relabelled."""
    node: Name | None = None
    """The node at fault. Operators leave it out, and the code that calls them fills it in."""

    @property
    def hint(self) -> str:
        return self.kind.value

    def at(self, node: ir.Node) -> Self:
        """Return this refusal, blamed on `node`."""
        return replace(self, node=Name.of(node))

    def describe(self, labels: Labels = _NO_LABELS) -> str:
        """Return the node and the detail in words, without the hint."""
        detail = self.detail
        if self.arguments:
            detail = detail.format(*(_in_words(argument, labels) for argument in self.arguments))
        return f"{self.node}: {detail}" if self.node else detail

    def __str__(self) -> str:
        return self.describe()


class RefusalGroup(NotFusable):
    """Several refusals that one check found together."""

    def __init__(self, refusals: Iterable[Refusal]) -> None:
        self.refusals = tuple(refusals)
        super().__init__(self.refusals)


def invalid(detail: str, *arguments: Argument) -> Refusal:
    """Return the refusal of a node that ONNX does not allow with these inputs or attributes."""
    return Refusal(Kind.INVALID, detail, arguments)


def unsupported_type(dtype: ir.DataType | None, example: str | None = None) -> Refusal:
    """Return the refusal of an element type. `example` names a tensor that has it."""
    detail = f"tensors of type {dtype} are not fused"
    if not example:
        return Refusal(Kind.ELEMENT_TYPE, detail)
    return Refusal(Kind.ELEMENT_TYPE, detail + ", such as {}", (Name(example),))


def data_dependent_shape() -> Refusal:
    """Return the refusal of a result whose shape is not a formula in sizes and counters."""
    return Refusal(Kind.DATA_DEPENDENT, "its shape depends on the data")


def format_refusals(refusals: Iterable[Refusal], labels: Labels = _NO_LABELS) -> str:
    """Return the text of a report. Refusals that differ only in names share one clause."""
    groups: dict[Hashable, list[Refusal]] = defaultdict(list)
    for refusal in dict.fromkeys(refusals):
        groups[_without_names(refusal)].append(refusal)
    clauses = []
    for first, *others in list(groups.values())[:_MAX_CLAUSES]:
        count = f" (and {len(others):,} more like it)" if others else ""
        clauses.append(f"{first.describe(labels)}{count}: {first.hint}")
    if len(groups) > _MAX_CLAUSES:
        clauses.append(f"and {len(groups) - _MAX_CLAUSES:,} other kinds")
    return "; ".join(clauses)


def _without_names(refusal: Refusal) -> Hashable:
    """Return a key that is equal for refusals that differ only in the user's names."""
    parts = (refusal.node, *refusal.arguments)
    anonymous = (part.op_type if isinstance(part, Name) else part for part in parts)
    return refusal.kind, refusal.detail, *anonymous


def _in_words(argument: Argument, labels: Labels) -> str:
    """Return a name in quotes, or a size or a shape with the user's labels for its symbols."""
    if isinstance(argument, Name):
        return str(argument)
    formula = str(list(argument) if isinstance(argument, tuple) else argument)
    return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), formula)
