"""Small ggml graphs described as data, in bench/graphs/.

A graph lists inputs, then calls of ggml's API. Shapes are in ggml's order, row length first. A string is a parameter if
the suite's case or `defaults` has it. Write a C float with a point or an exponent, and an integer without. `hint = 1`
on mul_mat marks its first argument as a Hadamard matrix.

A `fill` is normal; signs; constant; ascending or descending along each row; ties, of four distinct values; or masked,
with 99% of the values -inf.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.measure import fills

MAX_INTEGER = 2**31 - 1
"""A larger argument would be cut short by a function that takes a C int."""
MAX_ELEMENTS = 1 << 36

Value = int | float | str
TorchCall = list[Value | dict[str, Value]]
"""A function's name, then its arguments: the names of inputs, numbers, and tables of keyword arguments."""


@dataclass(frozen=True)
class Input:
    """Each timed copy has its own activations and weights. All copies read one `shared` weight.

    `read` is the share of its bytes that a kernel has to read. `values`, if any, are repeated in place of a `fill`.
    """

    name: str
    shape: list[int | str]
    type: str = "f32"
    role: Literal["activation", "weight", "shared"] = "activation"
    fill: str = "normal"
    read: float = 1.0
    values: list[Value] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [int(size) for size in self.shape]


@dataclass(frozen=True)
class Node:
    """The result of `ggml_<call>(ctx, *args)`. A string among `args` names a tensor or a parameter."""

    name: str
    call: str
    args: list[Value]
    hint: int = 0


@dataclass(frozen=True)
class GraphSpec:
    inputs: list[Input]
    nodes: list[Node]
    defaults: dict[str, Value] = field(default_factory=dict)

    @property
    def outputs(self) -> list[str]:
        """The nodes that no other node reads."""
        read = {arg for node in self.nodes for arg in node.args}
        return [node.name for node in self.nodes if node.name not in read]

    def bind(self, parameters: dict[str, Value]) -> "GraphSpec":
        """The graph with its parameters replaced by values. Raises ValueError for a name that is left over."""
        values = self.defaults | parameters

        def resolve(value: Value) -> Value:
            resolved = values.get(value, value) if isinstance(value, str) else value
            if isinstance(resolved, int) and abs(resolved) > MAX_INTEGER:
                raise ValueError(f"{resolved} is past the limit of {MAX_INTEGER:,}")
            return resolved

        def size(value: Value) -> int | str:
            if not isinstance(resolved := resolve(value), int) or resolved < 1:
                raise ValueError(f"the size {value!r} needs a positive whole number")
            return resolved

        def bound(leaf: Input) -> Input:
            if (fill := str(resolve(leaf.fill))) not in fills.KINDS:
                raise ValueError(f"the fill {fill!r} of {leaf.name!r} is none of: {', '.join(fills.KINDS)}")
            if not 0 < leaf.read <= 1:
                raise ValueError(f"`read` of {leaf.name!r} must be above 0 and at most 1")
            row = list(map(resolve, leaf.values))
            if unknown := [value for value in row if isinstance(value, str)]:
                raise ValueError(f"the value {unknown[0]!r} of {leaf.name!r} is no parameter or number")
            shape = list(map(size, leaf.shape))
            if not 1 <= len(shape) <= 4 or math.prod(map(int, shape)) > MAX_ELEMENTS:
                raise ValueError(f"{leaf.name!r} needs one to four sizes, and at most {MAX_ELEMENTS:,} elements")
            return replace(leaf, shape=shape, type=str(resolve(leaf.type)), fill=fill, values=row)

        inputs = list(map(bound, self.inputs))
        nodes = [replace(node, args=list(map(resolve, node.args))) for node in self.nodes]
        known = {tensor.name for tensor in inputs}
        for node in nodes:
            if unknown := [arg for arg in node.args if isinstance(arg, str) and arg not in known]:
                raise ValueError(f"node {node.name!r} reads {unknown[0]!r}, which is no parameter or earlier tensor")
            known.add(node.name)
        return GraphSpec(inputs, nodes)


@dataclass(frozen=True)
class OpCase:
    """A bound graph to time. `torch` is its equivalent in PyTorch."""

    name: str
    graph: GraphSpec
    max_copies: int
    torch: TorchCall = field(default_factory=list)
