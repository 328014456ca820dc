"""Calls the C API of the libraries in a folder, in a process of its own. Prints JSON."""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

from harness.execute.ggml import Backend

FIELDS = np.dtype(
    [(name, "i4") for name in ("version", "n_rows", "n_channels", "block", "window", "pooled")]
    + [("spread", "f4"), ("scale", "f4")]
)


def params_of(backend, name, **changes):
    params = np.zeros(1, FIELDS)
    assert backend.invoke("attn_params_init", params, name, returns=ctypes.c_bool)
    for key, value in changes.items():
        params[key] = value
    return params


def resolve(backend, requests):
    """For each request the parameters with their defaults filled in, or the message."""
    answers = []
    for request in requests:
        with backend.graph() as graph:
            operands = {"q": ["f32", [64, 8, 4]], "k": ["f16", [64, 96, 2]], "v": ["f16", [64, 96, 2]], "mask": None}
            specs = [request.pop(name, default) for name, default in operands.items()]
            tensors = [spec and graph.tensor(*spec) for spec in specs]
            params = params_of(backend, **request)
            message = backend.invoke("attn_params_resolve", params, *tensors, returns=ctypes.c_char_p)
            answers.append(message.decode() if message else dict(zip(FIELDS.names, params[0].item(), strict=True)))
    return answers


def listed(backend, settings):
    """The largest differences of the listed form, and of exact attention, from the form with a mask."""
    n, d, block, lengths = 512, 64, 16, (500, 333)
    rng = np.random.default_rng(1)
    mask, rows, blocks = np.zeros((2, 1, 1, n)), np.full((2, 128), -1), np.full((2, n // block), -1)
    for i, length in enumerate(lengths):
        mask[i, ..., length:] = -np.inf
        recent = (length - 64) // block
        blocks[i, : recent - 1] = range(1, recent)
        exact = [*range(block), *range(recent * block, length)]
        rows[i, : len(exact)] = exact

    with backend.graph() as graph:
        values = {}

        def leaf(type, array):
            tensor = graph.tensor(type, array.shape[::-1])
            values[tensor] = array
            return tensor

        q = leaf("f32", rng.normal(size=(2, 6, 1, d)))
        k, v = (leaf("f16", rng.normal(size=(2, n, d))) for _ in range(2))
        lists = [leaf("i32", array) for array in (rows, blocks, np.array([4, 4]))]

        def params(n_rows):
            return params_of(backend, n_rows=n_rows, block=block, **settings)

        if settings["name"] == "sketch":
            summaries = graph.call("attn_sketch", k, block)
        else:
            summaries = graph.call("attn_summarize", k, v if settings["pooled"] else None, block)
        outputs = [
            graph.call("attn_transform", q, k, v, leaf("f16", mask), params(4 * block)),
            graph.call("attn_transform_listed", q, k, v, summaries, *lists, params(7 * block)),
            graph.call("attn_transform", q, k, v, leaf("f16", mask), params(n)),
        ]
        graph.allocate(outputs)
        for tensor, array in values.items():
            graph.write(tensor, array)
        graph.run()
        masked, *others = map(graph.read, outputs)
    return [float(np.abs(other - masked).max()) for other in others]


if __name__ == "__main__":
    folder, job, argument = sys.argv[1:]
    print(json.dumps({"resolve": resolve, "listed": listed}[job](Backend(Path(folder), "CPU"), json.loads(argument))))
