"""The ladder's op and ggml's flash attention, as nodes of a graph that is built through ctypes."""

import ctypes
import math
from collections.abc import Mapping
from ctypes import c_bool, c_byte, c_char_p, c_float, c_int, c_int32
from typing import Any

from harness.execute.ggml import Backend, GgmlError, Graph, Tensor

OPTIONS: dict[str, Any] = {
    "n_rows": c_int32,
    "n_channels": c_int32,
    "block": c_int32,
    "window": c_int32,
    "pooled": c_int32,
    "spread": c_float,
    "scale": c_float,
}

_PREC_F32 = 10


class _Params(ctypes.Structure):
    """`struct ggml_attn_params`, with room for the fields that a later version appends."""

    _fields_ = (("version", c_int32), *OPTIONS.items(), ("later", c_byte * 256))


def versions(backend: Backend) -> list[str]:
    """The ladder, as the library knows it."""
    count = backend.invoke("attn_version_count", returns=c_int)
    return [backend.invoke("attn_version_name", index, returns=c_char_p).decode() for index in range(count)]


def exact(backend: Backend, graph: Graph, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Flash attention, accumulated in F32 as llama.cpp asks for it."""
    node = graph.call("flash_attn_ext", q, k, v, mask, 1 / math.sqrt(q.shape[0]), 0.0, 0.0)
    backend.invoke("prec_set_acc", node, _PREC_F32)
    return node


def transformed(
    backend: Backend,
    graph: Graph,
    version: str,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: Mapping[str, float],
) -> tuple[Tensor, dict[str, float]]:
    """The op on Q, K, V and a mask, and its options with the defaults filled in. Raises GgmlError if they don't fit."""
    params = _Params()
    address = ctypes.addressof(params)
    if not backend.invoke("attn_params_init", address, version, returns=c_bool):
        raise GgmlError(f"the ladder has no version {version!r}, only {', '.join(versions(backend))}")
    for name, value in options.items():
        setattr(params, name, value)
    if message := backend.invoke("attn_params_resolve", address, *operands, returns=c_char_p):
        raise GgmlError(message.decode())
    return graph.call("attn_transform", *operands, address), {name: getattr(params, name) for name in OPTIONS}
