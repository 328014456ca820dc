"""The process that runs PyTorch's exact attention on one problem, and prints its row. Without CUDA it prints none."""

import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from harness.attention import inputs
from harness.attention.result import TORCH, Problem, Row, Trial
from harness.attention.worker import Request, relative_error
from harness.measure import timing
from harness.records import structure


def measure(problem: Problem, seed: int, drawn: inputs.Operands) -> Trial:
    before = torch.cuda.memory_allocated()
    q, k, v = (torch.from_numpy(array[None]).cuda() for array in (drawn.q, drawn.k, drawn.v))
    visible = None if drawn.mask is None else torch.from_numpy(drawn.mask == 0).cuda()
    # Its fast kernels take a causal mask by name alone.
    is_causal = drawn.mask is not None and np.array_equal(drawn.mask, inputs.causal_mask(problem))
    mask = causal_lower_right(problem.queries, problem.shape.n) if is_causal else visible

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=problem.heads > problem.kv_heads)

    torch.cuda.reset_peak_memory_stats()
    output = attend()[0].float().cpu().numpy()
    memory = torch.cuda.max_memory_allocated() - before
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attend()

    def replay(times: int) -> None:
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()

    ns = statistics.median(timing.time_replays(replay, 1))
    return Trial(seed, relative_error(output, drawn.exact()), ns, memory)


def main() -> None:
    request = structure(Request, json.load(sys.stdin))
    if not torch.cuda.is_available():
        return
    capture = inputs.Capture.load(Path(request.capture)) if request.capture else None
    row = Row(request.problem, TORCH, TORCH)
    for seed in range(request.trials):
        row.trials.append(measure(request.problem, seed, inputs.draw(request.problem, seed, capture)))
    print(json.dumps(asdict(row)))


if __name__ == "__main__":
    main()
