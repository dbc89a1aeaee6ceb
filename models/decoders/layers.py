"""The graph of a decoder: embedding, layers of a token mixer and a feed-forward network, and the head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from models.decoders.shapes import Shape
from models.decoders.writer import BLOCK, Writer

EPSILON = 1e-5
TOKENS = ["batch_size", "sequence_length"]
CONVOLUTION_TAPS = 4


def write(
    shape: Shape, path: Path, dtype: DTypeLike = np.float16, *, last_logits: bool = False, router_logits: bool = False
) -> Path:
    """Writes the model, and its weights to `<path>.data`. `router_logits` adds an output for each router."""
    with path.with_name(f"{path.name}.data").open("wb") as data:
        writer = Writer(data, dtype)
        Decoder(writer, shape, router_logits).build(last_logits)
    onnx.save(writer.model(), path)
    return path


class Decoder:
    def __init__(self, writer: Writer, shape: Shape, router_logits: bool) -> None:
        self.w, self.shape, self.router_logits = writer, shape, router_logits
        self.ids = writer.input("input_ids", TOKENS, np.int64)
        self.lengths = self.mask_lengths()
        self.rotations = self.rotary_tables()

    def build(self, last_logits: bool) -> None:
        w, shape = self.w, self.shape
        logits = w.output("logits", ["batch_size", 1 if last_logits else "sequence_length", shape.vocabulary])
        residual = self.embed()
        x = self.norm("/model/layers.0/input_layernorm", residual, shape.hidden)
        for layer in range(shape.layers):
            name, mixer = f"/model/layers.{layer}", shape.pattern[layer % len(shape.pattern)]
            x = self.gated_delta(layer, x) if mixer == "delta" else self.attention(layer, x, mixer == "window")
            x, residual = self.skip_norm(f"{name}/post_attention_layernorm", residual, x)
            x = self.experts(layer, x) if shape.experts else self.feed_forward(f"{name}/mlp", x)
            following = f"/model/layers.{layer + 1}/input_layernorm"
            x, residual = self.skip_norm(following, residual, x, keep_sum=layer + 1 < shape.layers)
        if last_logits:
            x = w.node("Unsqueeze", "/lm_head/prune", [w.node("Gather", "/lm_head/prune", [x, -1], axis=1), [1]])
        self.project("/lm_head", x, shape.hidden, shape.vocabulary, outputs=[logits])

    def mask_lengths(self) -> list[str]:
        """Each sequence's length less one, and the mask's length."""
        w, name = self.w, "/model/attn_mask_reformat"
        mask = w.input("attention_mask", ["batch_size", "total_sequence_length"], np.int64)
        last = w.node("Sub", name, [w.node("ReduceSum", name, [mask, [1]], keepdims=0), [1]])
        total = w.node("Gather", name, [w.node("Shape", name, [mask]), 1], axis=0)
        return [w.node("Cast", value, [value], to=onnx.TensorProto.INT32) for value in (last, total)]

    def rotary_tables(self) -> list[str]:
        pairs = int(self.shape.head_size * self.shape.rotary_share) // 2
        angles = np.outer(np.arange(self.shape.positions), self.shape.rotary_base ** (-np.arange(pairs) / pairs))
        return [self.w.table("cos_cache", np.cos(angles)), self.w.table("sin_cache", np.sin(angles))]

    def embed(self) -> str:
        w, name = self.w, "/model/embed_tokens"
        table = w.normal("model.embed_tokens.weight", [self.shape.vocabulary, self.shape.hidden], 1, dtype=np.float16)
        rows = w.node("Gather", name, [table, self.ids])
        return rows if w.dtype == np.float16 else w.node("Cast", name, [rows], to=w.element())

    def project(
        self, name: str, x: str, depth: int, columns: int, bias: bool = False, outputs: Sequence[str] = ()
    ) -> str:
        weights = self.w.quantized(name, [columns], depth, [depth // BLOCK, BLOCK // 2])
        sizes: dict[str, Any] = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        y = self.w.node("com.microsoft.MatMulNBits", name, [x, *weights], outputs, **sizes)
        return self.w.node("Add", name, [y, self.w.normal(f"{name}.bias", [columns], 0.1)]) if bias else y

    def dense(self, name: str, x: str, columns: int) -> str:
        hidden = self.shape.hidden
        return self.w.node("MatMul", name, [x, self.w.normal(f"{name}.weight", [hidden, columns], hidden**-0.5)])

    def gain(self, name: str, size: int) -> str:
        return self.w.normal(f"{name}.weight", [size], 0.1, mean=1)

    def norm(self, name: str, x: str, size: int) -> str:
        inputs = [x, self.gain(name, size)]
        return self.w.node("SimplifiedLayerNormalization", name, inputs, axis=-1, epsilon=EPSILON, stash_type=1)

    def skip_norm(self, name: str, residual: str, x: str, keep_sum: bool = True) -> tuple[str, str]:
        inputs, total = [residual, x, self.gain(name, self.shape.hidden)], f"{name}/output_3"
        outputs = [f"{name}/output_0", "", "", total][: 4 if keep_sum else 1]
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        return self.w.node(operator, name, inputs, outputs, epsilon=EPSILON), total

    def by_head(self, name: str, x: str, size: int, unit_length: bool = False) -> str:
        """Normalises each head of `x`."""
        heads = self.w.node("Reshape", f"{name}/split", [x, [0, 0, -1, size]])
        heads = self.w.node("LpNormalization", name, [heads], p=2) if unit_length else self.norm(name, heads, size)
        return self.w.node("Reshape", f"{name}/merge", [heads, [0, 0, -1]])

    def gated(self, name: str, x: str, gate: str) -> str:
        """`x` times the SiLU of `gate`."""
        silu = self.w.node("Mul", f"{name}/act_fn", [gate, self.w.node("Sigmoid", f"{name}/act_fn", [gate])])
        return self.w.node("Mul", name, [silu, x])

    def state(self, layer: int, kind: str, shape: list[int | str]) -> tuple[str, str]:
        prefix = "past_key_values" if kind in ("key", "value") else "past"
        past = self.w.input(f"{prefix}.{layer}.{kind}", ["batch_size", *shape])
        grown = ["total_sequence_length" if size == "past_sequence_length" else size for size in shape]
        return past, self.w.output(f"present.{layer}.{kind}", ["batch_size", *grown])

    def attention(self, layer: int, x: str, windowed: bool) -> str:
        w, shape, name = self.w, self.shape, f"/model/layers.{layer}/attn"
        wide, narrow = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        if shape.gated_attention:
            sizes = {"q": wide, "k": narrow, "v": narrow}
            q, k, v = (self.project(f"{name}/{part}_proj", x, shape.hidden, size) for part, size in sizes.items())
            q, k = (self.by_head(f"{heads}/norm", heads, shape.head_size) for heads in (q, k))
        else:
            q, k, v = self.project(f"{name}/qkv_proj", x, shape.hidden, wide + 2 * narrow, shape.biases), "", ""
        cache: list[int | str] = [shape.key_heads, "past_sequence_length", shape.head_size]
        past, present = zip(*(self.state(layer, kind, cache) for kind in ("key", "value")), strict=True)
        sinks = ["", "", w.normal(f"{name}.sinks", [shape.heads], 1, mean=2)] if shape.sinks else []
        y = w.node(
            "com.microsoft.GroupQueryAttention",
            name,
            [q, k, v, *past, *self.lengths, *self.rotations, *sinks],
            [f"{name}/output_0", *present],
            num_heads=shape.heads,
            kv_num_heads=shape.key_heads,
            # Twice the usual, so that seeded queries tell keys apart, and a wrong key shows in the logits.
            scale=2 * shape.head_size**-0.5,
            local_window_size=shape.window if windowed else -1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        if shape.gated_attention:
            gate = self.project(f"{name}/gate_proj", x, shape.hidden, wide)
            y = w.node("Mul", name, [y, w.node("Sigmoid", name, [gate])])
        return self.project(f"{name}/o_proj", y, wide, shape.hidden, shape.biases)

    def gated_delta(self, layer: int, x: str) -> str:
        w, shape, name = self.w, self.shape, f"/model/layers.{layer}/linear_attn"
        size, heads = shape.delta_head_size, shape.delta_value_heads
        widths = [shape.delta_key_heads * size, shape.delta_key_heads * size, heads * size]
        q, k, v = parts = [f"{name}/{part}" for part in "qkv"]
        mixed = self.convolve(layer, self.project(f"{name}/qkv_proj", x, shape.hidden, sum(widths)), sum(widths))
        w.node("Split", name, [mixed, widths], parts, axis=-1)
        q, k = (self.by_head(f"{part}_l2norm", part, size, unit_length=True) for part in (q, k))

        step = w.node("Add", name, [self.dense(f"{name}/a_proj", x, heads), w.normal(f"{name}.dt_bias", [heads], 1)])
        speeds = w.table(f"{name}.neg_exp_A", -np.geomspace(0.01, 1, heads))
        decay = w.node("Mul", f"{name}/decay", [w.node("Softplus", name, [step]), speeds])
        beta = w.node("Sigmoid", name, [self.dense(f"{name}/b_proj", x, heads)])
        past, present = self.state(layer, "recurrent", [heads, size, size])
        y = w.node(
            "com.microsoft.LinearAttention",
            name,
            [q, k, v, past, decay, beta],
            [f"{name}/output_0", present],
            q_num_heads=shape.delta_key_heads,
            kv_num_heads=heads,
            update_rule="gated_delta",
            scale=size**-0.5,
        )
        gate = self.project(f"{name}/z_proj", x, shape.hidden, heads * size)
        y = self.gated(name, self.by_head(f"{name}/norm", y, size), gate)
        return self.project(f"{name}/out_proj", y, heads * size, shape.hidden)

    def convolve(self, layer: int, x: str, channels: int) -> str:
        w, name = self.w, f"/model/layers.{layer}/linear_attn/conv1d"
        past, present = self.state(layer, "conv", [channels, CONVOLUTION_TAPS - 1])
        inputs = [
            w.node("Transpose", f"{name}/before", [x], perm=[0, 2, 1]),
            w.normal(f"{name}.weight", [channels, 1, CONVOLUTION_TAPS], 0.5),
            w.normal(f"{name}.bias", [channels], 0.1),
            past,
        ]
        outputs = [f"{name}/output_0", present]
        y = w.node("com.microsoft.CausalConvWithState", name, inputs, outputs, ndim=1, activation="silu")
        return w.node("Transpose", f"{name}/after", [y], perm=[0, 2, 1])

    def feed_forward(self, name: str, x: str) -> str:
        hidden, inner = self.shape.hidden, self.shape.inner
        gate, up = (self.project(f"{name}/{part}_proj", x, hidden, inner) for part in ("gate", "up"))
        return self.project(f"{name}/down_proj", self.gated(name, up, gate), inner, hidden)

    def experts(self, layer: int, x: str) -> str:
        w, shape, name = self.w, self.shape, f"/model/layers.{layer}/moe"
        scores = self.project(f"{name}/router", x, shape.hidden, shape.experts, bias=True)
        exposed = [w.output(f"router_logits.{layer}", ["tokens", shape.experts])] if self.router_logits else []
        inputs = [x, w.node("Reshape", f"{name}/router", [scores, [-1, shape.experts]], exposed)]
        for part, rows, depth in [("gate_up", 2 * shape.inner, shape.hidden), ("down", shape.hidden, shape.inner)]:
            inputs += w.quantized(f"{name}/{part}_proj", [shape.experts, rows], depth, [depth // 2])
            inputs.append(w.normal(f"{name}/{part}_proj.bias", [shape.experts, rows], 0.1))
        return w.node(
            "com.microsoft.QMoE",
            name,
            inputs,
            k=shape.chosen_experts,
            normalize_routing_weights=1,
            expert_weight_bits=4,
            block_size=BLOCK,
            activation_type="swiglu",
            activation_alpha=1.702,
            activation_beta=1.0,
            swiglu_fusion=1,
            swiglu_limit=7.0,
        )
