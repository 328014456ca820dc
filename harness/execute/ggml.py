"""A ctypes binding that builds and runs small ggml graphs from NumPy.

Toggles are read once per process, so use it in a worker that was started with its arm's environment.

    with Backend(build.bin, "CUDA0").graph() as graph:
        h = graph.tensor("f32", [64, 64], weight=True)
        x = graph.tensor("f32", [64, 3])
        y = graph.call("mul_mat", h, x, hint=HINT_HADAMARD)
        graph.allocate([y])
        graph.write(x, values)
        graph.run()
        result = graph.read(y)

Shapes are in ggml's order, row length first. Arrays are in NumPy's, row length last.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

HINT_HADAMARD = 1

_USAGE_WEIGHTS = 1
_MAX_TYPES = 44
_BYTES_A_COPY = 1 << 20
_DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32, "i64": np.int64}


class GgmlError(RuntimeError):
    """ggml declined a request."""


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _TensorHead(ctypes.Structure):
    """The leading fields of the public `struct ggml_tensor`."""

    _fields_ = (("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4))


@dataclass(frozen=True)
class Tensor:
    address: int
    type: str
    shape: tuple[int, ...]
    nbytes: int


def _to_c(value: object) -> object:
    # On 64-bit Linux every integer argument takes a full register or stack slot, whatever its C type.
    match value:
        case Tensor():
            return c_void_p(value.address)
        case np.ndarray():
            return c_void_p(value.ctypes.data)
        case int():
            return c_int64(value)
        case float():
            return c_float(value)
        case str():
            return value.encode()
    return value


class Backend:
    """One device of the ggml libraries in a build's folder. Its products may round to BF16 from `bf16_columns` on."""

    def __init__(self, folder: Path, device: str, bf16_columns: int | None = None) -> None:
        self.bf16_columns = bf16_columns
        # Symbol lookup in libggml also searches libggml-base, which it links.
        self._library = ctypes.CDLL(str(folder / "libggml.so"))
        self.invoke("backend_load_all_from_path", bytes(folder))
        self.device = device
        self.handle = self._start(device)
        # The scheduler wants a CPU backend last.
        self.handles = [self.handle] if device == "CPU" else [self.handle, self._start("CPU")]
        self.type_names = [(self.invoke("type_name", i, returns=c_char_p) or b"").decode() for i in range(_MAX_TYPES)]

    def invoke(self, name: str, *args: object, returns: Any = None) -> Any:
        """Call `ggml_<name>`. A Python float is passed as a C float, and an int as any integer."""
        function = getattr(self._library, f"ggml_{name}", None)
        if function is None:
            raise GgmlError(f"this build has no ggml_{name}")
        function.restype = returns
        return function(*map(_to_c, args))

    def type_id(self, name: str) -> int:
        for index, known in enumerate(self.type_names):
            if known.lower() == name.lower():
                return index
        raise GgmlError(f"ggml has no type '{name}'")

    def is_quantized(self, type: str) -> bool:
        return bool(self.invoke("is_quantized", self.type_id(type), returns=c_bool))

    def encode(self, type: str, values: NDArray[Any]) -> NDArray[np.uint8]:
        """The bytes of `values` as ggml stores them in `type`, quantized by rows if need be."""
        if type in _DTYPES:
            return np.ascontiguousarray(values, _DTYPES[type]).reshape(-1).view(np.uint8)
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        type_id = self.type_id(type)
        data = np.empty(len(rows) * self.invoke("row_size", type_id, rows.shape[1], returns=c_size_t), np.uint8)
        self.invoke("quantize_chunk", type_id, rows, data, 0, *rows.shape, None)
        return data

    @contextmanager
    def graph(self, max_tensors: int = 1024) -> Iterator["Graph"]:
        """An empty graph, whose memory is freed on exit."""
        with ExitStack() as cleanup:
            yield Graph(self, max_tensors, cleanup)

    def _start(self, device: str) -> int:
        handle: int | None = self.invoke("backend_init_by_name", device, None, returns=c_void_p)
        if handle is None:
            raise GgmlError(f"ggml cannot start the device {device}")
        return handle


class Graph:
    """Declare tensors and calls, `allocate`, then `write`, `run` and `read` as often as needed."""

    def __init__(self, backend: Backend, max_tensors: int, cleanup: ExitStack) -> None:
        self._backend = backend
        self.bf16_columns = backend.bf16_columns
        self._invoke = backend.invoke
        self._cleanup = cleanup
        self._size = max_tensors
        memory = max_tensors * self._invoke("tensor_overhead", returns=c_size_t)
        memory += self._invoke("graph_overhead_custom", max_tensors, False, returns=c_size_t)
        self._weights, self._inputs, self._nodes = (
            self._own("free", "init", _InitParams(memory, None, True)) for _ in range(3)
        )
        self._graph = self._invoke("new_graph_custom", self._nodes, max_tensors, False, returns=c_void_p)
        handles = (c_void_p * len(backend.handles))(*backend.handles)
        self._scheduler = self._own(
            "backend_sched_free", "backend_sched_new", handles, None, len(handles), 2 * max_tensors, False, True
        )

    def tensor(self, type: str, shape: Sequence[int], *, weight: bool = False) -> Tensor:
        """A leaf. Kernels may treat a weight as constant."""
        type_id = self._backend.type_id(type)
        if shape[0] % self._invoke("blck_size", type_id, returns=c_int64):
            raise GgmlError(f"a row of {shape[0]} is not a whole number of {type} blocks")
        context = self._weights if weight else self._inputs
        ne = (c_int64 * len(shape))(*shape)
        return self._wrap(self._invoke("new_tensor", context, type_id, len(shape), ne, returns=c_void_p))

    def call(self, name: str, *args: Tensor | int | float | None, hint: int = 0) -> Tensor:
        """The node `ggml_<name>(ctx, *args)`. `hint` is for `mul_mat`."""
        node = self._wrap(self._invoke(name, self._nodes, *args, returns=c_void_p))
        if hint:
            self._invoke("mul_mat_set_hint", node, hint)
        return node

    def count_tensors(self) -> int:
        """The tensors declared so far. One call may have made several."""
        count = 0
        for context in (self._weights, self._inputs, self._nodes):
            tensor = self._invoke("get_first_tensor", context, returns=c_void_p)
            while tensor:
                count += 1
                tensor = self._invoke("get_next_tensor", context, tensor, returns=c_void_p)
        return count

    def allocate(self, outputs: Sequence[Tensor], *, reuse_memory: bool = False) -> None:
        """Place the graph of `outputs` on the device. With `reuse_memory`, nodes may alias as they do in a model."""
        for output in outputs:
            self._invoke("set_output", output)
            self._invoke("build_forward_expand", self._graph, output)
        if buffer := self._allocate_context(self._weights):
            self._invoke("backend_buffer_set_usage", buffer, _USAGE_WEIGHTS)
        self._allocate_context(self._inputs)
        if not reuse_memory:
            self._allocate_context(self._nodes)
        for index in range(self._invoke("graph_n_nodes", self._graph, returns=c_int)):
            node = self._invoke("graph_node", self._graph, index, returns=c_void_p)
            if not self._invoke("backend_supports_op", self._backend.handle, node, returns=c_bool):
                op = self._invoke("op_desc", node, returns=c_char_p).decode()
                raise GgmlError(f"{self._backend.device} does not support this {op}")
            self._invoke("backend_sched_set_tensor_backend", self._scheduler, node, self._backend.handle)
        if not self._invoke("backend_sched_alloc_graph", self._scheduler, self._graph, returns=c_bool):
            raise GgmlError(f"{self._backend.device} is out of memory")

    def write(self, tensor: Tensor, values: NDArray[Any]) -> None:
        """Store values, converted to the tensor's type. An array of uint8 is stored as it is."""
        data = np.ascontiguousarray(values) if values.dtype == np.uint8 else self._backend.encode(tensor.type, values)
        if data.nbytes != tensor.nbytes:
            raise GgmlError(f"{data.nbytes} bytes do not fit a tensor of {tensor.nbytes}")
        self.tile(tensor, data)

    def tile(self, tensor: Tensor, data: NDArray[np.uint8]) -> None:
        """Fill a tensor with repeats of `data`."""
        data = np.tile(data.ravel(), max(1, _BYTES_A_COPY // data.nbytes))
        for offset in range(0, tensor.nbytes, data.nbytes):
            self._invoke("backend_tensor_set", tensor, data, offset, min(data.nbytes, tensor.nbytes - offset))

    def memset(self, tensor: Tensor, byte: int) -> None:
        self._invoke("backend_tensor_memset", tensor, byte, 0, tensor.nbytes)

    def copy(self, source: Tensor, target: Tensor) -> None:
        self._invoke("backend_tensor_copy", source, target)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        """A contiguous tensor's values, with leading dimensions of 1 dropped."""
        values = np.empty(tensor.shape[::-1], _DTYPES[tensor.type])
        self._invoke("backend_tensor_get", tensor, values, 0, values.nbytes)
        return values

    def run(self, times: int = 1) -> None:
        """Queue the graph `times` times and wait once. On CUDA the second run captures it and later ones replay."""
        for _ in range(times):
            if status := self._invoke("backend_sched_graph_compute_async", self._scheduler, self._graph, returns=c_int):
                raise GgmlError(f"the graph failed with status {status}")
        self._invoke("backend_sched_synchronize", self._scheduler)

    def _wrap(self, address: int) -> Tensor:
        head = _TensorHead.from_address(address)
        shape = tuple(head.ne[: self._invoke("n_dims", address, returns=c_int)])
        nbytes = self._invoke("nbytes", address, returns=c_size_t)
        return Tensor(address, self._backend.type_names[head.type], shape, nbytes)

    def _own(self, destructor: str, constructor: str, *args: object) -> int:
        handle: int | None = self._invoke(constructor, *args, returns=c_void_p)
        if handle is None:
            raise GgmlError(f"ggml_{constructor} is out of memory")
        self._cleanup.callback(self._invoke, destructor, handle)
        return handle

    def _allocate_context(self, context: int) -> int | None:
        buffer_type = self._invoke("backend_get_default_buffer_type", self._backend.handle, returns=c_void_p)
        if not self._invoke("backend_alloc_ctx_tensors_from_buft_size", context, buffer_type, returns=c_size_t):
            return None
        return self._own("backend_buffer_free", "backend_alloc_ctx_tensors_from_buft", context, buffer_type)
