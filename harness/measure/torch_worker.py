"""The process that times PyTorch's equivalents of op rows, in the same way as ggml's."""

import math
from typing import Any

import torch

from harness.measure import fills, timing
from harness.measure.graphs import Input, OpCase, TorchCall, Value

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def filled(leaf: Input, device: str) -> torch.Tensor:
    values = leaf.values or fills.pattern(leaf.fill, leaf.sizes[0])
    pattern = torch.as_tensor(values).flatten().to(device, _DTYPES[leaf.type])
    count = math.prod(leaf.sizes)
    return pattern[:count].repeat(math.ceil(count / len(pattern)))[:count].view(leaf.sizes[::-1])


def call(equivalent: TorchCall, tensors: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The outputs of a row's equivalent."""

    def argument(value: Value) -> Any:
        return tensors.get(value, value) if isinstance(value, str) else value

    name, *arguments = equivalent
    keywords = {key: argument(value) for table in arguments if isinstance(table, dict) for key, value in table.items()}
    outputs = getattr(torch, str(name))(*(argument(a) for a in arguments if not isinstance(a, dict)), **keywords)
    return tuple(outputs) if isinstance(outputs, tuple) else (outputs,)


def _run(case: OpCase) -> timing.Timing:
    first = {leaf.name: filled(leaf, "cuda") for leaf in case.graph.inputs}
    own = [leaf.name for leaf in case.graph.inputs if leaf.role != "shared"]
    # This first call also sets up the libraries, which a capture cannot do.
    nbytes = sum(tensor.nbytes for tensor in (*call(case.torch, first), *(first[name] for name in own)))
    copies = [first | {name: first[name].clone() for name in own} for _ in range(timing.count_copies(case, nbytes))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call(case.torch, copy) for copy in copies]

    def replay(times: int) -> None:
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()

    return timing.Timing(case.name, timing.time_replays(replay, len(outputs)), nbytes)


if __name__ == "__main__":
    for requested in timing.read_request().cases:
        timing.reply(_run(requested))
