"""Which type each matrix of a model gets: the same for all, the choice of `llama-quantize`, or one of its own.

All mixes but DYNAMIC are what the pin's llama-quantize makes with no importance matrix. The tests compare the two.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from harness.models.writer import block_size

FLOATS = ("F32", "F16", "BF16")
# A dynamic mix deals these out in turn. IQ3_S, which only upstream's kernels take, falls between the first Q and V.
QUANTIZED = (
    *("Q4_K", "IQ3_S", "Q6_K", "Q5_K", "IQ4_XS", "Q3_K", "Q8_0", "Q4_0"),
    *("Q5_1", "Q2_K", "IQ4_NL", "MXFP4", "Q4_1", "Q5_0", "Q2_0", "Q1_0"),
)
TYPES = (*FLOATS, *QUANTIZED)
DYNAMIC = "DYNAMIC"

# For rows that are no whole number of a type's blocks.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL", "IQ3_S": "IQ4_NL"}


@dataclass(frozen=True)
class Place:
    """Where a matrix is. `role` is its name within a layer, and `group` the query heads to a KV head."""

    role: str
    layer: int
    layers: int
    group: int

    @property
    def makes_values(self) -> bool:
        return self.role in ("attn_v", "attn_qkv")


def _medium(place: Place) -> str | None:
    """Six bits in the first and last eighth of the layers, and in every third one between."""
    first, last = place.layers // 8, 7 * place.layers // 8
    favoured = not first <= place.layer < last or (place.layer - first) % 3 == 2
    return "Q6_K" if favoured and (place.makes_values or place.role.startswith("ffn_down")) else None


def _q3_k_m(place: Place) -> str | None:
    if place.makes_values:
        return "Q5_K" if place.layer < 2 else "Q4_K"
    if place.role == "ffn_down":
        return "Q5_K" if place.layer < place.layers // 16 else "Q4_K"
    return "Q4_K" if place.role == "attn_output" else None


def _iq4_xs(place: Place) -> str | None:
    early_down = place.role == "ffn_down" and place.layer < place.layers // 8
    return "Q5_K" if early_down or (place.makes_values and place.group >= 4) else None


def _experts_alone(place: Place) -> str | None:
    return "MXFP4" if place.role.endswith("_exps") else None


@dataclass(frozen=True)
class Mix:
    """`upgrade` names the matrices of a layer that get another type than `base`."""

    file_type: str
    base: str
    upgrade: Callable[[Place], str | None] | None
    output: str = "Q6_K"


MIXES = {
    "Q3_K_M": Mix("Q3_K_M", "Q3_K", _q3_k_m),
    "Q4_K_M": Mix("Q4_K_M", "Q4_K", _medium),
    "Q5_K_M": Mix("Q5_K_M", "Q5_K", _medium),
    "IQ4_XS_MIX": Mix("IQ4_XS", "IQ4_XS", _iq4_xs),
    "MXFP4_MOE": Mix("MXFP4_MOE", "Q8_0", _experts_alone, output="Q8_0"),
    DYNAMIC: Mix("Q4_K_M", "Q4_K", None),
}


def file_type(name: str) -> str:
    """The member of `LlamaFileType` that is nearest to a type or a mix."""
    nearest = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}.get(name, name)
    return "ALL_F32" if name == "F32" else f"MOSTLY_{MIXES[name].file_type if name in MIXES else nearest}"


class Chooser:
    """Gives the matrices of one model their types. Ask for those of the layers in the file's order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._mix = MIXES.get(name)
        self._turns = itertools.cycle(QUANTIZED)

    def embedding(self, columns: int) -> str:
        """The type of an embedding that is not the output too."""
        return _fitted(self._mix.base, columns) if self._mix else self._name

    def output(self, columns: int) -> str:
        return _fitted(self._mix.output, columns) if self._mix else self._name

    def in_layer(self, place: Place, columns: int) -> str:
        if not self._mix:
            return self._name
        return _fitted(
            (self._mix.upgrade(place) or self._mix.base) if self._mix.upgrade else next(self._turns), columns
        )


def _fitted(type_name: str, columns: int) -> str:
    choices = (type_name, _FALLBACKS.get(type_name, "Q4_0"), "F16")
    return next(choice for choice in choices if columns % block_size(choice) == 0)
