"""Runs TOP_K and ggml_sample_tail on the arrays in a folder, in a process that holds one build's libraries."""

import sys
from pathlib import Path

import numpy as np

from harness.execute.ggml import Backend

libraries, device, k, folder = sys.argv[1:]
logits, settings = (np.load(Path(folder, f"{name}.npy")) for name in ("logits", "settings"))
with Backend(Path(libraries), device).graph() as graph:
    x, chosen = (graph.tensor("f32", values.shape[::-1]) for values in (logits, settings))
    result = graph.call("sample_tail", x, graph.call("top_k", x, int(k)), chosen)
    graph.allocate([result], reuse_memory=True)
    graph.write(x, logits)
    graph.write(chosen, settings)
    graph.run()
    np.save(Path(folder, "result.npy"), graph.read(result).reshape(len(logits), -1))
