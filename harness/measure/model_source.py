"""The model of a row: a shape to synthesize, or a user's file."""

from dataclasses import dataclass
from pathlib import Path

from harness.errors import UserError
from harness.models import inspect, shapes, synth


@dataclass(frozen=True)
class ModelFile:
    path: Path
    random_weights: bool
    bytes_a_token: int | None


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
        path = self.path or synth.ensure(self.name)
        return ModelFile(path, inspect.validate(path).random_weights, _bytes_a_token(path))


def _bytes_a_token(path: Path) -> int | None:
    """The weights that one decode step reads. Unknown for a mixture of experts and for a model in several files."""
    reader = inspect.read(path, arrays=False)
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    if (inspect.value(reader, "split.count") or 1) > 1 or any("_exps." in name for name in sizes):
        return None
    # A step reads one row of the embedding, unless it is the output matrix too.
    return sum(sizes.values()) - (sizes.get("token_embd.weight", 0) if "output.weight" in sizes else 0)
