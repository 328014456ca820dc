"""The process that times PyTorch's equivalents of op rows, in the same way as ggml's."""

import torch

from harness.measure import timing
from harness.measure.graphs import Input, OpCase

_DTYPES = {"f32": torch.float32, "f16": torch.float16}


def _random(leaf: Input) -> torch.Tensor:
    return torch.randn(leaf.sizes[::-1], dtype=_DTYPES[leaf.type], device="cuda")


def _run(case: OpCase) -> timing.Timing:
    name, *arguments = case.torch
    function = getattr(torch, name)
    inputs = {leaf.name: leaf for leaf in case.graph.inputs}
    leaves = [inputs[argument] for argument in arguments]
    first = [_random(leaf) for leaf in leaves]
    own = [leaf.role != "shared" for leaf in leaves]
    # This first call also sets up the libraries, which a capture cannot do.
    nbytes = function(*first).nbytes + sum(tensor.nbytes for tensor, mine in zip(first, own, strict=True) if mine)
    copies = [
        [tensor.clone() if mine else tensor for tensor, mine in zip(first, own, strict=True)]
        for _ in range(timing.count_copies(case, nbytes))
    ]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [function(*copy) for copy in copies]

    def replay(times: int) -> None:
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()

    return timing.Timing(case.name, timing.time_replays(replay, len(outputs)), nbytes)


if __name__ == "__main__":
    for requested in timing.read_request().cases:
        timing.reply(_run(requested))
