"""Suites and their rows, read from bench/NAME.toml. docs/reference.md describes the keys."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from harness import paths
from harness.errors import UserError
from harness.measure.graphs import GraphSpec, OpCase, TorchCall, Value
from harness.measure.model_source import ModelSource
from harness.models import shapes
from harness.records import invalid, read_toml

MAX_COPIES = 200
MAX_ROWS = 10_000
MAX_SAMPLES = 1000
REPETITIONS = 3

_MANUAL = "docs/reference.md"
_LONG_PROMPT = 8192
_TEST = re.compile(r"(pp|tg)([1-9]\d{0,6})(?:x([1-9]\d{0,3}))?(?:\+([1-9]\d?))?")


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """The kernels that each patch launches on a row, unless the patch that has `superseded` it there is on.

    With `arch`, they are expected of a build for that SM alone.
    """

    expects: dict[str, list[str]] = field(default_factory=dict)
    superseded: dict[str, str] = field(default_factory=dict)
    arch: int | None = None


@dataclass(frozen=True)
class Serving:
    """How llama-server samples: on the device or not, and with which fields in each request.

    With `flags` it gets those and no others, and each sequence is a client that streams its answers, `turns` of them.
    """

    backend_sampling: bool
    request: tuple[tuple[str, Value], ...]
    flags: str | None = None
    turns: int = 1


@dataclass(frozen=True)
class Context:
    """A KV cache of the type `cache` that holds `depth` tokens, and the budget of lossy attention if that is on.

    With `prompt`, only so many tokens are read, and shifted copies of them fill the cache.
    """

    depth: int
    cache: str = "f16"
    attn_transform: str | None = None
    prompt: int | None = None
    unified: bool = False
    attn_transform_prompt: bool = False

    def __str__(self) -> str:
        lossy = f", lossy {self.attn_transform}" if self.attn_transform else ""
        lossy += ", lossy prompt" * self.attn_transform_prompt
        return f"at {self.depth} {'unified ' if self.unified else ''}{self.cache}{lossy}"


@dataclass(frozen=True)
class Test:
    """`pp512` reads a prompt, `tg128` generates, and `tg64x4` generates for four sequences at once.

    `tg64+3` has a draft of three more tokens in each step, of which it takes some back.

    With `serving`, the sequences are the slots of a server. The first of the `repetitions` captures the CUDA graph,
    and is dropped.
    """

    name: str
    prompt: bool
    length: int
    sequences: int | None
    serving: Serving | None = None
    context: Context | None = None
    repetitions: int = REPETITIONS
    draft: int = 0

    @classmethod
    def parse(cls, name: str) -> "Test":
        match = _TEST.fullmatch(name)
        if not match or (match[1] == "pp" and (match[3] or match[4])):
            raise ValueError(f"the test {name!r} is not of the form pp512, tg128, tg64x4 or tg64+3")
        return cls(name, match[1] == "pp", int(match[2]), int(match[3]) if match[3] else None, draft=int(match[4] or 0))

    @property
    def is_long_prompt(self) -> bool:
        """Whether it has so many ubatches that it needs no warm-up. It may have a single repetition, which is kept."""
        return self.prompt and self.length >= _LONG_PROMPT

    @property
    def stepped(self) -> bool:
        """Whether decode-logits runs it. llama-bench has one sequence, and reads every token of its depth."""
        return not self.serving and bool(self.sequences or self.draft or (self.context and self.context.prompt))

    def within(self, context: Context) -> "Test":
        if self.sequences or context.depth < 0:
            raise ValueError(f"{self.name!r} cannot run {context}: that takes one sequence and a depth of 0 or more")
        if context.prompt is not None and (self.prompt or context.prompt < 1 or context.depth % context.prompt):
            raise ValueError(f"{self.name!r} cannot run {context}: `prompt` takes a tg test, and divides the depth")
        if context.unified and not context.prompt:
            raise ValueError(f"{self.name!r} cannot run {context}: `unified` needs `prompt`")
        return replace(self, name=f"{self.name} {context}", context=context)


@dataclass(frozen=True)
class OpRow:
    case: OpCase
    expectation: Expectation

    @property
    def name(self) -> str:
        return self.case.name


@dataclass(frozen=True)
class ModelRow:
    """A row with `shares` is also timed in the arms that turn the patches on one by one."""

    model: ModelSource
    test: Test
    expectation: Expectation
    shares: bool

    @property
    def name(self) -> str:
        return f"{self.model.name} {self.test.name}"


@dataclass(frozen=True)
class Suite:
    name: str
    default: bool
    samples: int
    rows: list[OpRow | ModelRow]


@dataclass(frozen=True)
class _OpEntry(Expectation):
    name: str
    graph: str
    cases: list[dict[str, Value | list[Value]]]
    max_copies: int = MAX_COPIES
    torch: TorchCall = field(default_factory=list)


@dataclass(frozen=True)
class _ModelEntry(Expectation):
    models: list[str]
    tests: list[str]
    contexts: list[Context] = field(default_factory=list)
    repetitions: int = REPETITIONS
    shares: bool = False


@dataclass(frozen=True)
class _ServeEntry(Expectation):
    models: list[str]
    tokens: int
    slots: list[int] = field(default_factory=list)
    clients: list[int] = field(default_factory=list)
    flags: str = ""
    turns: int = 1
    label: str = ""
    backend_sampling: bool = False
    request: dict[str, Value] = field(default_factory=dict)
    shares: bool = False


@dataclass(frozen=True)
class _SuiteFile:
    samples: int
    default: bool = False
    op: list[_OpEntry] = field(default_factory=list)
    model: list[_ModelEntry] = field(default_factory=list)
    serve: list[_ServeEntry] = field(default_factory=list)


def names() -> list[str]:
    return sorted(path.stem for path in paths.data("bench").glob("*.toml"))


def load(name: str) -> Suite:
    if name not in names():
        raise UserError(f"unknown suite {name!r}. The suites are: {', '.join(names())}.")
    path = paths.data("bench") / f"{name}.toml"
    file = read_toml(_SuiteFile, path, _MANUAL)
    try:
        if _count_rows(file) > MAX_ROWS:
            raise ValueError(f"it has more than the limit of {MAX_ROWS:,} rows")
        rows: list[OpRow | ModelRow] = [_op_row(entry, case) for entry in file.op for case in _cases(entry)]
        for entry in file.model:
            tests = [replace(Test.parse(test), repetitions=entry.repetitions) for test in entry.tests]
            if entry.repetitions < 1 or (entry.repetitions == 1 and not all(test.is_long_prompt for test in tests)):
                raise ValueError("the first repetition is dropped, so a test needs at least 2")
            rows += _model_rows(entry, [test.within(each) for test in tests for each in entry.contexts] or tests)
        for served in file.serve:
            rows += _model_rows(served, list(_served_tests(served)))
        if len({row.name for row in rows}) < len(rows):
            raise ValueError("two rows have the same name")
        if not 2 <= file.samples <= MAX_SAMPLES:
            raise ValueError(f"an interval needs at least 2 samples, and the limit is {MAX_SAMPLES}")
    except ValueError as error:
        raise invalid(path, error, _MANUAL) from None
    return Suite(name, file.default, file.samples, rows)


def load_graph(name: str) -> GraphSpec:
    return read_toml(GraphSpec, paths.data("bench") / "graphs" / f"{name}.toml", _MANUAL)


def _count_rows(file: _SuiteFile) -> int:
    cases = (case.values() for entry in file.op for case in entry.cases)
    ops = sum(math.prod(len(value) for value in values if isinstance(value, list)) for values in cases)
    tests = sum(len(entry.models) * len(entry.tests) * max(1, len(entry.contexts)) for entry in file.model)
    return ops + tests + sum(len(entry.models) * len(entry.slots + entry.clients) for entry in file.serve)


def _model_rows(entry: _ModelEntry | _ServeEntry, tests: list[Test]) -> list[ModelRow]:
    expectation = _expectation(entry)
    for model in entry.models:
        shapes.get(model)
    return [ModelRow(ModelSource(model), test, expectation, entry.shares) for model in entry.models for test in tests]


def _served_tests(entry: _ServeEntry) -> Iterator[Test]:
    if min(entry.slots + entry.clients, default=0) < 1 or min(entry.tokens, entry.turns) < 1:
        raise ValueError("a served row needs at least one slot or client, one token and one turn")
    if entry.flags and entry.slots:
        raise ValueError("`flags` go with `clients`, not with `slots`")
    request = tuple(sorted(entry.request.items()))
    label = f", {entry.label}" if entry.label else ""
    for slots in entry.slots:
        name = f"serve{entry.tokens}x{slots} {'-bs' if entry.backend_sampling else 'default'}{label}"
        yield Test(name, False, entry.tokens, slots, Serving(entry.backend_sampling, request))
    for clients in entry.clients:
        flags = " ".join(entry.flags.split() + ["-bs"] * entry.backend_sampling)
        name = f"stream{entry.tokens}x{clients} {flags or 'no flag'}{label}"
        yield Test(name, False, entry.tokens, clients, Serving(entry.backend_sampling, request, flags, entry.turns))


def _cases(entry: _OpEntry) -> Iterator[dict[str, Value]]:
    """A case with lists stands for every combination of their values."""
    for case in entry.cases:
        if [] in case.values():
            raise ValueError(f"a case of {entry.name!r} has an empty list")
        for values in product(*(value if isinstance(value, list) else [value] for value in case.values())):
            yield dict(zip(case, values, strict=True))


def _op_row(entry: _OpEntry, parameters: dict[str, Value]) -> OpRow:
    graph = load_graph(entry.graph)
    try:
        name = entry.name.format_map(graph.defaults | parameters)
    except KeyError as error:
        raise ValueError(f"the name {entry.name!r} uses {error}, which is no parameter") from None
    except (AttributeError, IndexError, TypeError):
        raise ValueError(f"the name {entry.name!r} may hold only parameters in its braces, as in {{rows}}") from None
    if entry.max_copies < 1:
        raise ValueError(f"{name!r} needs at least one copy")
    torch = _torch_call(entry.torch, graph, graph.defaults | parameters)
    return OpRow(OpCase(name, graph.bind(parameters), entry.max_copies, torch), _expectation(entry))


def _torch_call(call: TorchCall, graph: GraphSpec, parameters: dict[str, Value]) -> TorchCall:
    """The call with its parameters replaced by values."""

    def resolve(value: Value) -> Value:
        if not isinstance(value, str) or any(leaf.name == value for leaf in graph.inputs):
            return value
        if value not in parameters:
            raise ValueError(f"`torch` passes {value!r}, which is no parameter or input")
        return parameters[value]

    if call and not isinstance(call[0], str):
        raise ValueError("`torch` must start with the name of a function")
    arguments = (
        {key: resolve(value) for key, value in argument.items()} if isinstance(argument, dict) else resolve(argument)
        for argument in call[1:]
    )
    return [*call[:1], *arguments]


def _expectation(entry: Expectation) -> Expectation:
    return Expectation(expects=entry.expects, superseded=entry.superseded, arch=entry.arch)
