"""A graph evaluated as llama.cpp's are: by a scheduler with a CPU behind the device, and built anew in place."""

import copy
import ctypes
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_char_p, c_int, c_void_p
from functools import cache

import numpy as np

from harness.check.trial import Array
from harness.execute.ggml import Backend, GgmlError, Graph, Tensor
from harness.models import writer

_MAX_TENSORS = 256
_USAGE_WEIGHTS = 1
_Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)


class ScheduledGraph(Graph):
    """Nodes run in the order in which they are added. The leaves outlive a `clear`."""

    def __init__(self, backend: Backend, cleanup: ExitStack) -> None:
        super().__init__(backend, _MAX_TENSORS, cleanup)
        self._on_cpu: set[int] = set()

    def clear(self) -> None:
        """Drop the nodes. The next ones get their addresses, so that CUDA takes them for the graph that it captured."""
        self._invoke("backend_sched_reset", self._scheduler)
        self._invoke("reset", self._nodes)
        self._graph = self._invoke("new_graph_custom", self._nodes, _MAX_TENSORS, False, returns=c_void_p)
        self._on_cpu.clear()

    def add(self, node: Tensor, *, on_cpu: bool = False) -> None:
        self._invoke("build_forward_expand", self._graph, node)
        if on_cpu:
            self._on_cpu.add(node.address)

    def keep(self, node: Tensor) -> None:
        self._invoke("set_output", node)

    def set(self, setter: str, node: Tensor, value: int) -> None:
        self._invoke(setter, node, value)

    def place_leaves(self) -> None:
        if buffer := self._allocate_context(self._weights):
            self._invoke("backend_buffer_set_usage", buffer, _USAGE_WEIGHTS)
        self._allocate_context(self._inputs)

    def reserve(self) -> None:
        """Lay the nodes out in memory that they share. That uses them up, so `clear` and add them again."""
        self._schedule("reserve")

    def place_nodes(self, *, reuse_memory: bool) -> None:
        if not reuse_memory:
            self._allocate_context(self._nodes)
        self._schedule("alloc_graph")

    def watch(self, nodes: Collection[int], look: Callable[[int], None]) -> None:
        """Stop each evaluation after the nodes at these addresses, and call `look` with the address."""

        def callback(address: int, ask: bool, _: object) -> bool:
            if not ask:
                look(address)
            return address in nodes

        self._callback = _Callback(callback)
        self._invoke("backend_sched_set_eval_callback", self._scheduler, self._callback, None)

    def values(self, tensor: Tensor) -> Array:
        """A contiguous tensor of any type, as rows of F32."""
        data = np.empty(tensor.nbytes, np.uint8)
        self._invoke("backend_tensor_get", tensor, data, 0, data.nbytes)
        return writer.decode(data, tensor.type.upper()).reshape(-1, tensor.shape[0])

    def _schedule(self, step: str) -> None:
        for index in range(self._invoke("graph_n_nodes", self._graph, returns=c_int)):
            node = self._invoke("graph_node", self._graph, index, returns=c_void_p)
            handle = self._backend.handles[-1 if node in self._on_cpu else 0]
            if not self._invoke("backend_supports_op", handle, node, returns=c_bool):
                op = self._invoke("op_desc", node, returns=c_char_p).decode()
                raise GgmlError(f"{self._backend.device} does not support this {op}")
            self._invoke("backend_sched_set_tensor_backend", self._scheduler, node, handle)
        if not self._invoke(f"backend_sched_{step}", self._scheduler, self._graph, returns=c_bool):
            raise GgmlError(f"{self._backend.device} is out of memory")


@contextmanager
def scheduled(backend: Backend, *, reference: bool) -> Iterator[ScheduledGraph]:
    """An empty graph on the backend's device, or as a `reference` on the CPU's plainest ops."""
    with ExitStack() as cleanup:
        yield ScheduledGraph(_reference(backend) if reference else backend, cleanup)


@cache
def _reference(backend: Backend) -> Backend:
    cpu = backend.invoke("backend_init_by_name", "CPU", None, returns=c_void_p)
    device = backend.invoke("backend_get_device", cpu, returns=c_void_p)
    registry = backend.invoke("backend_dev_backend_reg", device, returns=c_void_p)
    setter = backend.invoke("backend_reg_get_proc_address", registry, "ggml_backend_cpu_set_use_ref", returns=c_void_p)
    ctypes.CFUNCTYPE(None, c_void_p, c_bool)(setter)(cpu, True)
    # On graphs this small, more threads only wait for each other.
    setter = backend.invoke("backend_reg_get_proc_address", registry, "ggml_backend_set_n_threads", returns=c_void_p)
    ctypes.CFUNCTYPE(None, c_void_p, c_int)(setter)(cpu, 1)
    reference = copy.copy(backend)
    reference.device, reference.handle, reference.handles = "CPU", cpu, [cpu]
    return reference
