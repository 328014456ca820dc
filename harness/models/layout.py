"""The tensors and hyperparameters of a shape, with scales that make random weights behave like a model's.

Each projection keeps the size of its input, and all the residual branches together add about as much as the embedding
holds. So every sublayer moves the logits, and rounding noise does not grow from layer to layer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.models.hadamard import EMBEDDING, OUTPUT
from harness.models.mixes import MIXES, Chooser, Place
from harness.models.random_weights import exact, generator, matrix, uniform, with_zero_rows
from harness.models.shapes import Shape
from harness.models.writer import Tensor
from harness.source import gguf_py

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
BIAS = 0.5
SINK = 3.0
# Random layers give all tokens much in common, which would send them to the same experts. So the routers read so many
# channels that no layer writes. Their logits spread this widely from token to token, and their bias far less.
ROUTER_CHANNELS = 64
ROUTER_GAIN = 1.5
ROUTER_BIAS = 0.1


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
    header.add_rope_freq_base(float(shape.rope_base))
    if shape.rope_scaling in ("linear", "yarn"):
        header.add_rope_scaling_type(gguf_py.load().RopeScalingType(shape.rope_scaling))
        header.add_rope_scaling_factor(float(shape.rope_factor))
    if shape.rope_scaling == "yarn":
        header.add_rope_scaling_orig_ctx_len(shape.rope_context)
    if shape.window:
        header.add_sliding_window(shape.window)
        header.add_sliding_window_pattern(shape.window_interval)
    if shape.experts:
        header.add_expert_count(shape.experts)
        header.add_expert_used_count(shape.experts_used)
        header.add_expert_feed_forward_length(shape.ffn)
    if shape.shared_ffn:
        header.add_expert_shared_feed_forward_length(shape.shared_ffn)
    if shape.hybrid:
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
    types = Chooser(shape.type)
    # Gemma multiplies its embedding by the root of its width.
    embedding_std = 1 / math.sqrt(shape.hidden) if shape.arch == "gemma3" else 1.0
    embedding_type = types.output(shape.hidden) if shape.tied else types.embedding(shape.hidden)
    yield matrix(EMBEDDING, shape.vocab, shape.hidden, embedding_type, embedding_std)
    if shape.rope_scaling == "llama3":
        yield exact("rope_freqs.weight", _frequency_factors(shape))
    for layer in range(shape.layers):
        block = _Block(shape, layer, types)
        yield from block.linear_attention() if (layer + 1) % shape.attention_interval else block.attention()
        yield from block.feed_forward()

    # The signs keep a tied model from always predicting the token that it has just read.
    rng = generator("output_norm")
    output_norm = rng.uniform(0.5, 1.5, shape.hidden) * rng.choice((-1, 1), shape.hidden)
    if shape.tied:
        yield exact("output_norm.weight", output_norm * LOGIT_STD / math.sqrt(shape.hidden) / embedding_std)
    else:
        yield exact("output_norm.weight", output_norm)
        yield matrix(OUTPUT, shape.vocab, shape.hidden, types.output(shape.hidden), LOGIT_STD / math.sqrt(shape.hidden))


def _frequency_factors(shape: Shape) -> NDArray[Any]:
    """Llama 3 slows the pairs that turn less than once in `rope_context` tokens, and none that turn four times."""
    turns = shape.rope_context / (2 * math.pi) / shape.rope_base ** np.arange(0, 1, 2 / shape.head_size)
    return 1 / np.asarray(np.interp(turns, (1, 4), (1 / shape.rope_factor, 1)))


@dataclass(frozen=True)
class _Block:
    shape: Shape
    layer: int
    types: Chooser

    @property
    def prefix(self) -> str:
        return f"blk.{self.layer}"

    def attention(self) -> Iterator[Tensor]:
        shape = self.shape
        width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        gated = shape.hybrid
        yield self._norm("attn_norm", shape.hidden)
        yield self._read("attn_q", 2 * width if gated else width, gain=QUERY_GAIN)
        yield self._read("attn_k", kv_width)
        yield self._read("attn_v", kv_width)
        if shape.arch == "gpt-oss":
            yield uniform(f"{self.prefix}.attn_sinks.weight", shape.heads, 0.0, SINK)
            yield self._residual_bias("attn_output")
        if shape.arch in ("qwen2", "gpt-oss"):
            for kind, size in (("attn_q", width), ("attn_k", kv_width), ("attn_v", kv_width)):
                yield uniform(f"{self.prefix}.{kind}.bias", size, -BIAS, BIAS)
        elif shape.arch != "llama":
            yield self._norm("attn_q_norm", shape.head_size, gain=QUERY_GAIN)
            yield self._norm("attn_k_norm", shape.head_size)
        yield self._write("attn_output", width, ATTENTION_GAIN if gated else ATTENTION_GAIN / 2)
        yield from self._post_norm("post_attention_norm")

    def linear_attention(self) -> Iterator[Tensor]:
        shape, heads = self.shape, self.shape.linear_value_heads
        channels = (2 * shape.linear_key_heads + heads) * LINEAR_HEAD_SIZE
        yield self._norm("attn_norm", shape.hidden)
        yield self._read("attn_qkv", channels)
        yield self._read("attn_gate", heads * LINEAR_HEAD_SIZE)
        yield matrix(f"{self.prefix}.ssm_conv1d.weight", channels, CONV_KERNEL, "F32", 1 / math.sqrt(CONV_KERNEL))
        gate_type = None if shape.type in MIXES else shape.gate_type
        yield self._read("ssm_alpha", heads, type_name=gate_type)
        yield self._read("ssm_beta", heads, type_name=gate_type)
        yield uniform(f"{self.prefix}.ssm_dt.bias", heads, 0.0, 1.0)
        yield exact(
            f"{self.prefix}.ssm_a", -1 / generator(self.prefix).permutation(np.geomspace(*MEMORY_TOKENS, heads))
        )
        yield self._norm("ssm_norm", LINEAR_HEAD_SIZE)
        yield self._write("ssm_out", heads * LINEAR_HEAD_SIZE, LINEAR_GAIN)

    def feed_forward(self) -> Iterator[Tensor]:
        shape = self.shape
        yield self._norm("post_attention_norm" if shape.hybrid or shape.arch == "gpt-oss" else "ffn_norm", shape.hidden)
        if shape.experts:
            yield from self._mixture()
            return
        yield self._read("ffn_gate", shape.ffn)
        yield self._read("ffn_up", shape.ffn)
        yield self._write("ffn_down", shape.ffn, FFN_GAIN)
        yield from self._post_norm("post_ffw_norm")

    def _mixture(self) -> Iterator[Tensor]:
        shape = self.shape
        router = np.zeros((shape.experts, shape.hidden))
        router[:, :ROUTER_CHANNELS] = generator(self.prefix + "router").choice(
            (-1, 1), (shape.experts, ROUTER_CHANNELS)
        )
        yield exact(f"{self.prefix}.ffn_gate_inp.weight", router * ROUTER_GAIN / math.sqrt(ROUTER_CHANNELS))
        # The weighted sum averages over the experts.
        down_std = FFN_GAIN * math.sqrt(shape.experts_used / 2 / (shape.ffn * 2 * shape.layers))
        for kind, rows, columns, std in (
            ("ffn_gate_exps", shape.ffn, shape.hidden, 1 / math.sqrt(shape.hidden)),
            ("ffn_up_exps", shape.ffn, shape.hidden, 1 / math.sqrt(shape.hidden)),
            ("ffn_down_exps", shape.hidden, shape.ffn, down_std),
        ):
            name = f"{self.prefix}.{kind}"
            stacked = matrix(f"{name}.weight", shape.experts * rows, columns, self._type(kind, columns), std)
            silent = ROUTER_CHANNELS if kind == "ffn_down_exps" else 0
            yield with_zero_rows(replace(stacked, shape=(shape.experts, rows, columns)), silent)
            if shape.arch == "gpt-oss":
                bias = BIAS * std * math.sqrt(columns) / 4
                yield exact(
                    f"{name}.bias",
                    generator(name).uniform(-bias, bias, (shape.experts, rows)) * (np.arange(rows) >= silent),
                )
        if shape.arch == "gpt-oss":
            yield uniform(f"{self.prefix}.ffn_gate_inp.bias", shape.experts, -ROUTER_BIAS, ROUTER_BIAS)
        if shape.shared_ffn:
            bound = 1 / math.sqrt(shape.hidden)
            yield uniform(f"{self.prefix}.ffn_gate_inp_shexp.weight", shape.hidden, -bound, bound)
            yield self._read("ffn_gate_shexp", shape.shared_ffn)
            yield self._read("ffn_up_shexp", shape.shared_ffn)
            yield self._write("ffn_down_shexp", shape.shared_ffn, FFN_GAIN)

    def _residual_bias(self, kind: str) -> Tensor:
        name, hidden, bound = f"{self.prefix}.{kind}.bias", self.shape.hidden, BIAS / (2 * self.shape.layers)
        return exact(name, generator(name).uniform(-bound, bound, hidden) * (np.arange(hidden) >= ROUTER_CHANNELS))

    def _post_norm(self, kind: str) -> Iterator[Tensor]:
        """Gemma's norm after a branch, which alone sets how much the branch adds."""
        if self.shape.arch == "gemma3":
            yield self._norm(kind, self.shape.hidden, gain=1 / math.sqrt(2 * self.shape.layers))

    def _type(self, kind: str, columns: int) -> str:
        shape = self.shape
        return self.types.in_layer(Place(kind, self.layer, shape.layers, shape.heads // shape.kv_heads), columns)

    def _norm(self, kind: str, size: int, gain: float = 1.0) -> Tensor:
        return uniform(f"{self.prefix}.{kind}.weight", size, 0.5 * gain, 1.5 * gain)

    def _read(self, kind: str, rows: int, gain: float = 1.0, type_name: str | None = None) -> Tensor:
        """A projection out of the residual stream."""
        columns = self.shape.hidden
        std = gain / math.sqrt(columns)
        return matrix(f"{self.prefix}.{kind}.weight", rows, columns, type_name or self._type(kind, columns), std)

    def _write(self, kind: str, columns: int, gain: float) -> Tensor:
        """A projection into the residual stream."""
        std = gain / math.sqrt(columns * 2 * self.shape.layers)
        weights = matrix(f"{self.prefix}.{kind}.weight", self.shape.hidden, columns, self._type(kind, columns), std)
        return with_zero_rows(weights, ROUTER_CHANNELS) if self.shape.experts else weights
