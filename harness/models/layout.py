"""The tensors and hyperparameters of a shape, with scales that make random weights behave like a model's.

Each projection keeps the size of its input, and all the residual branches together add about as much as the embedding
holds. So every sublayer moves the logits, and rounding noise does not grow from layer to layer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.models.hadamard import EMBEDDING, OUTPUT
from harness.models.random_weights import exact, generator, matrix, uniform
from harness.models.shapes import Shape
from harness.models.writer import Tensor

LINEAR_HEAD_SIZE = 128
CONV_KERNEL = 4
CONTEXT_LENGTH = 262144
LOGIT_STD = 2.0
MEMORY_TOKENS = (4, 1024)  # The heads of a linear-attention layer forget over these spans, and all between.

# Gating, and averaging over positions, shrink a branch. These gains restore it.
FFN_GAIN = 1.7
LINEAR_GAIN = 1.7
ATTENTION_GAIN = 4.0
QUERY_GAIN = 1.5


def describe(shape: Shape, header: Any) -> None:
    """Add the hyperparameters to a `GGUFWriter`."""
    header.add_context_length(CONTEXT_LENGTH)
    header.add_block_count(shape.layers)
    header.add_embedding_length(shape.hidden)
    header.add_feed_forward_length(shape.ffn)
    header.add_head_count(shape.heads)
    header.add_head_count_kv(shape.kv_heads)
    header.add_key_length(shape.head_size)
    header.add_value_length(shape.head_size)
    header.add_layer_norm_rms_eps(1e-6)
    header.add_rope_freq_base(1e7)
    if shape.arch == "qwen35":
        header.add_rope_dimension_count(64)
        header.add_rope_dimension_sections([11, 11, 10, 0])
        header.add_full_attention_interval(shape.attention_interval)
        header.add_ssm_conv_kernel(CONV_KERNEL)
        header.add_ssm_state_size(LINEAR_HEAD_SIZE)
        header.add_ssm_group_count(shape.linear_key_heads)
        header.add_ssm_time_step_rank(shape.linear_value_heads)
        header.add_ssm_inner_size(shape.linear_value_heads * LINEAR_HEAD_SIZE)


def tensors(shape: Shape) -> Iterator[Tensor]:
    """Every tensor of the model."""
    yield matrix(EMBEDDING, shape.vocab, shape.hidden, shape.type, 1.0)
    for layer in range(shape.layers):
        block = _Block(shape, f"blk.{layer}")
        yield from block.linear_attention() if (layer + 1) % shape.attention_interval else block.attention()
        yield from block.feed_forward()

    # The signs keep a tied model from always predicting the token that it has just read.
    rng = generator("output_norm")
    output_norm = rng.uniform(0.5, 1.5, shape.hidden) * rng.choice((-1, 1), shape.hidden)
    if shape.tied:
        yield exact("output_norm.weight", output_norm * LOGIT_STD / math.sqrt(shape.hidden))
    else:
        yield exact("output_norm.weight", output_norm)
        yield matrix(OUTPUT, shape.vocab, shape.hidden, shape.type, LOGIT_STD / math.sqrt(shape.hidden))


@dataclass(frozen=True)
class _Block:
    shape: Shape
    prefix: str

    def attention(self) -> Iterator[Tensor]:
        shape = self.shape
        width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        gated = shape.arch == "qwen35"
        yield self._norm("attn_norm", shape.hidden)
        yield self._read("attn_q", 2 * width if gated else width, gain=QUERY_GAIN)
        yield self._read("attn_k", kv_width)
        yield self._read("attn_v", kv_width)
        if shape.arch != "llama":
            yield self._norm("attn_q_norm", shape.head_size, gain=QUERY_GAIN)
            yield self._norm("attn_k_norm", shape.head_size)
        yield self._write("attn_output", width, ATTENTION_GAIN if gated else ATTENTION_GAIN / 2)

    def linear_attention(self) -> Iterator[Tensor]:
        shape, heads = self.shape, self.shape.linear_value_heads
        channels = (2 * shape.linear_key_heads + heads) * LINEAR_HEAD_SIZE
        yield self._norm("attn_norm", shape.hidden)
        yield self._read("attn_qkv", channels)
        yield self._read("attn_gate", heads * LINEAR_HEAD_SIZE)
        yield matrix(f"{self.prefix}.ssm_conv1d.weight", channels, CONV_KERNEL, "F32", 1 / math.sqrt(CONV_KERNEL))
        yield self._read("ssm_alpha", heads, type_name=shape.gate_type)
        yield self._read("ssm_beta", heads, type_name=shape.gate_type)
        yield uniform(f"{self.prefix}.ssm_dt.bias", heads, 0.0, 1.0)
        yield exact(
            f"{self.prefix}.ssm_a", -1 / generator(self.prefix).permutation(np.geomspace(*MEMORY_TOKENS, heads))
        )
        yield self._norm("ssm_norm", LINEAR_HEAD_SIZE)
        yield self._write("ssm_out", heads * LINEAR_HEAD_SIZE, LINEAR_GAIN)

    def feed_forward(self) -> Iterator[Tensor]:
        shape = self.shape
        yield self._norm("post_attention_norm" if shape.arch == "qwen35" else "ffn_norm", shape.hidden)
        yield self._read("ffn_gate", shape.ffn)
        yield self._read("ffn_up", shape.ffn)
        yield self._write("ffn_down", shape.ffn, FFN_GAIN)

    def _norm(self, kind: str, size: int, gain: float = 1.0) -> Tensor:
        return uniform(f"{self.prefix}.{kind}.weight", size, 0.5 * gain, 1.5 * gain)

    def _read(self, kind: str, rows: int, gain: float = 1.0, type_name: str | None = None) -> Tensor:
        """A projection out of the residual stream."""
        std = gain / math.sqrt(self.shape.hidden)
        return matrix(f"{self.prefix}.{kind}.weight", rows, self.shape.hidden, type_name or self.shape.type, std)

    def _write(self, kind: str, columns: int, gain: float) -> Tensor:
        """A projection into the residual stream."""
        std = gain / math.sqrt(columns * 2 * self.shape.layers)
        return matrix(f"{self.prefix}.{kind}.weight", self.shape.hidden, columns, self.shape.type, std)
