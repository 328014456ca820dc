"""Computes the real op for the tests, in a process that has loaded no other build's libraries."""

import pickle
import sys
from pathlib import Path

from harness.attention import op
from harness.execute.ggml import Backend, GgmlError


def compute(backend, version, arrays, types, options):
    """The arrays are Q, K, V and perhaps a mask, each as (batch, heads, rows, columns)."""
    with backend.graph() as graph:
        tensors = [graph.tensor(type, array.shape[::-1]) for type, array in zip(types, arrays, strict=False)]
        node, _ = op.transformed(backend, graph, version, (*tensors, None)[:4], options)
        graph.allocate([node])
        for tensor, array in zip(tensors, arrays, strict=True):
            graph.write(tensor, array)
        graph.run()
        batch, heads, queries, _ = arrays[0].shape
        return graph.read(node).reshape(batch, queries, heads, -1).swapaxes(1, 2)


def main():
    backend = Backend(Path(sys.argv[1]), "CPU")
    reply = op.versions(backend)
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
        if not sys.stdin.buffer.peek(1):
            return
        try:
            reply = compute(backend, *pickle.load(sys.stdin.buffer))
        except GgmlError as error:
            reply = error


if __name__ == "__main__":
    main()
