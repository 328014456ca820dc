"""checks.toml: the models and schedules of the model checks."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from harness.check import serving, soak
from harness.check.decode import Schedule


@dataclass(frozen=True)
class Variant:
    """A model spec, with or without its adapter, and the patches whose kernels it has to launch."""

    model: str
    lora: bool = False
    expect: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.model + "+lora" * self.lora


@dataclass(frozen=True)
class Endurance:
    model: str
    steps: int


@dataclass(frozen=True)
class Setup:
    """A way to run models, as flags of `decode-logits`. With `watch`, a callback reads the inputs of the products."""

    name: str
    models: list[str]
    seqs: int = 1
    steps: int = 32
    churn: bool = False
    flags: str = ""
    cache: str = "f16"
    split: str | None = None
    watch: bool = False


@dataclass(frozen=True)
class Plan:
    allowance: float
    sensitivity: str
    endurance: Endurance
    schedules: dict[str, Schedule]
    variants: list[Variant]
    setup_allowance: float
    setups: list[Setup]
    threaded: list[str]
    servers: list[serving.Setup]
    requests: list[serving.Request]
    soak: soak.Soak


def load() -> Plan:
    """The plan that comes with the harness."""
    document = tomllib.loads(Path(__file__).with_name("checks.toml").read_text(encoding="utf-8-sig"))
    return Plan(
        allowance=document["allowance"],
        sensitivity=document["sensitivity"],
        endurance=Endurance(**document["endurance"]),
        schedules={name: Schedule(**table) for name, table in document["schedules"].items()},
        variants=[Variant(**table) for table in document["variant"]],
        setup_allowance=document["setup_allowance"],
        setups=[Setup(**table) for table in document["setup"]],
        threaded=document["threaded"],
        servers=[serving.Setup(**table) for table in document["server"]],
        requests=document["requests"],
        soak=soak.Soak(**document["soak"]),
    )
