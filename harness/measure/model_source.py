"""The model of a row: a shape to synthesize, or a user's file."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import UserError
from harness.models import inspect, shapes, synth


@dataclass(frozen=True)
class ModelFile:
    """`nbytes` is of all its parts. A synthetic model needs no `sha256`, since its file's name holds one."""

    path: Path
    random_weights: bool
    arch: str
    types: frozenset[str]
    nbytes: int
    bytes_a_token: int | None
    sha256: str | None


@dataclass(frozen=True)
class ModelSource:
    """With no `path`, `name` is the spec of a synthetic model."""

    name: str
    path: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "ModelSource":
        """Check the argument of `-m`. A bare word that names no file is a spec."""
        path = Path(text).expanduser().absolute()
        if not path.exists() and not {"/", "."} & set(text):
            return cls(shapes.get(text).spec)
        inspect.validate(path)
        if "," in str(path):
            raise UserError(f"llama-bench splits paths at commas. Link to {path} from a path with none, and name that.")
        return cls(path.name, path)

    def fetch(self) -> ModelFile:
        """The file, synthesized first if need be."""
        info = inspect.validate(self.path or synth.ensure(self.name))
        nbytes, sha256 = sum(info.sizes.values()), info.sha256() if self.path else None
        return ModelFile(info.path, info.random_weights, info.arch, info.types, nbytes, _bytes_a_token(info), sha256)


def parse_all(texts: Sequence[str]) -> list[ModelSource]:
    """Files that share a name are told apart by their folders."""
    sources = list(dict.fromkeys(map(ModelSource.parse, texts)))
    uses = Counter(source.name for source in sources)
    twins = [source.path for source in sources if source.path and uses[source.name] > 1]
    return [
        replace(source, name=os.path.relpath(source.path, os.path.commonpath(twins)))
        if source.path in twins and source.path
        else source
        for source in sources
    ]


def _bytes_a_token(info: inspect.ModelInfo) -> int | None:
    """The weights that one decode step reads. Unknown for a mixture of experts."""
    sizes = info.sizes
    if any("_exps." in name for name in sizes):
        return None
    # A step reads one row of the embedding, unless it is the output matrix too.
    return sum(sizes.values()) - (sizes.get("token_embd.weight", 0) if "output.weight" in sizes else 0)
