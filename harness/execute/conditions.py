"""The machine and the build behind a result."""

from dataclasses import dataclass
from typing import Self

from harness.build import gpu
from harness.build.builds import Build
from harness.execute import arms


@dataclass
class Conditions:
    """What must be equal for samples to be pooled. `gpu` is None when the CPU was measured.

    `only` holds the patches that `--only` named, in series order, with commas between.
    """

    gpu: str | None
    driver: str | None
    build: dict[str, str]
    only: str | None
    variables: dict[str, str]

    @classmethod
    def of(cls, build: Build, only: str | None = None) -> Self:
        """Those of a run of `build` on this machine."""
        card = gpu.detect() if build.cuda else None
        name, driver = (card.name, card.driver) if card else (None, None)
        return cls(name, driver, build.info, only, arms.inherited_variables())
