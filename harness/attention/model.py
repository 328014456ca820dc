"""Drives `decode-text` (harness/native/decode-text.cpp) on one model."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness import paths, process
from harness.attention.config import PROMPT
from harness.attention.inputs import Capture
from harness.attention.reference import Array
from harness.build.builds import Build
from harness.build.native import DECODE_TEXT
from harness.console import note
from harness.errors import UserError
from harness.execute import arms
from harness.models import inspect

REWIND = -1
"""Among the tokens of the decode steps, this one goes back to the end of the prefix."""
MAX_TEXT_BYTES = 256 << 20

_AT_ANY_LENGTH = {"LLAMA_ATTN_TRANSFORM_MIN": "1"}
_CHARACTERS_A_TOKEN = 8
# The last tokens of a text that was cut may differ from those of the whole.
_SPARE_TOKENS = 256


@dataclass(frozen=True)
class Text:
    name: str
    content: str

    @classmethod
    def read(cls, path: Path, name: str | None = None) -> "Text":
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(
                f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for a text. Name a shorter one."
            )
        try:
            content = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            content = "\0"
        if "\0" in content:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        return cls(name or path.name, content)


@dataclass(frozen=True)
class Decoded:
    """Each step's logits, the nodes that the steps computed by op, and llama.cpp's counts of transformed attention.

    `prompt_ops` has the nodes that computed the prefix, whenever that was.
    """

    logits: Array
    ops: dict[str, int]
    counts: dict[str, int]
    prompt_ops: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    build: Build
    path: Path
    threads: int | None = None

    @cached_property
    def sha256(self) -> str:
        return inspect.validate(self.path).sha256()

    def tokenize(self, pieces: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """The tokens that start a sequence, and those of each piece."""
        reply = self._run("tokenize", [], "".join(f"{piece}\0" for piece in pieces))
        return reply["start"], reply["tokens"]

    def first_tokens(self, text: Text, count: int) -> list[int]:
        """Only about as much of the text is tokenized as they need."""
        length = _CHARACTERS_A_TOKEN * (count + _SPARE_TOKENS)
        while True:
            start, (tokens,) = self.tokenize([text.content[:length]])
            if len(tokens) >= count + _SPARE_TOKENS or length >= len(text.content):
                break
            length *= 4
        if len(start + tokens) < count:
            raise UserError(
                f"{text.name} has {len(start + tokens)} tokens, and {count} are needed. "
                "Name a longer text, or pass a smaller --tokens."
            )
        return (start + tokens)[:count]

    def capture(self, text: Text, count: int, source: str) -> Capture:
        """Q, K and V as flash attention gets them, from one head of each layer that has the first layer's head size."""
        reply, values = self._run_on_tokens("capture", self.first_tokens(text, count))
        sizes = reply["head_sizes"]
        if not sizes:
            raise UserError(
                f"{self.path} has no layer of flash attention with equal K and V heads. Name another model."
            )
        layers = np.split(values, count * np.cumsum([3 * size + 2 for size in sizes[:-1]], dtype=int))
        # Trials take the heads in order, so any few of them should come from all over the model.
        kept = np.random.default_rng(0).permutation([layer for layer in layers if layer.size == layers[0].size])
        heads, spans = np.split(kept, [3 * count * sizes[0]], axis=1)
        return Capture(heads.reshape(len(kept), 3, count, -1), source, spans.reshape(-1, count, 2).astype(np.int32))

    def state_path(self, prefix: Sequence[int], cache: str, switches: dict[str, str]) -> Path:
        """Where the KV cache of a prefix is kept. It depends on the kernels, and on the switches for prompts."""
        key = [self.sha256, self.build.info, arms.device(self.build), cache, switches, list(prefix)]
        return paths.home() / "states" / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]

    def decode(self, prefix: list[int], steps: list[int], budget: str | None, cache: str = "f16") -> Decoded:
        """One decode step a token. `budget` is as for --attn-transform, or PROMPT, and None is exact attention."""
        switches = {"LLAMA_ATTN_TRANSFORM_PROMPT": "on", **_AT_ANY_LENGTH} if budget == PROMPT else {}
        state = self.state_path(prefix, cache, switches)
        nodes = state.with_suffix(".json")
        if not (state.exists() and nodes.exists()):
            note(f"  reading a prompt of {len(prefix)} tokens")
            with paths.atomic_write(state) as partial:
                reply, _ = self._run_on_tokens("decode", prefix, str(len(prefix)), partial, cache, **switches)
            paths.write_if_changed(nodes, json.dumps(reply["prompt_ops"]).encode())
        env = {"LLAMA_ATTN_TRANSFORM": budget, **_AT_ANY_LENGTH} if budget and budget != PROMPT else {}
        reply, logits = self._run_on_tokens("decode", prefix + steps, str(len(prefix)), state, cache, **env)
        return Decoded(
            logits.reshape(-1, reply["vocab"]), reply["ops"], reply["counts"], json.loads(nodes.read_bytes())
        )

    def _run_on_tokens(self, mode: str, tokens: list[int], *args: str | Path, **env: str) -> tuple[Any, Array]:
        threads = self.threads or len(os.sched_getaffinity(0))
        with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
            out = Path(scratch) / "values"
            words = [arms.device(self.build), str(threads), out, *args]
            return self._run(mode, words, " ".join(map(str, tokens)), **env), np.fromfile(out, np.float32)

    def _run(self, mode: str, args: process.Command, input: str, **env: str) -> Any:
        command = [self.build.bin / DECODE_TEXT, mode, self.path, *args]
        completed = process.run(command, env=arms.patched(self.build).env(**env), input=input)
        if completed.returncode != 0:
            raise UserError(f"could not run {self.path.name}: {process.describe_failure(completed)}")
        return json.loads(completed.stdout.splitlines()[-1])
