"""The sizes of published decoders."""

from dataclasses import dataclass, replace
from typing import Literal, Self

Mixer = Literal["attention", "window", "delta"]


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    # Of the feed-forward network, or of one expert.
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    # What mixes the tokens in each layer, repeated to the last layer.
    pattern: tuple[Mixer, ...] = ("attention",)
    positions: int = 131072
    rotary_base: float = 500000
    rotary_share: float = 1
    window: int = 0
    sinks: bool = False
    biases: bool = False
    # Attention normalises each head of its queries and keys, and gates its result.
    gated_attention: bool = False
    experts: int = 0
    chosen_experts: int = 0
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_head_size: int = 0

    def cut(self, layers: int) -> Self:
        """With fewer layers, and still one of each kind if there is room."""
        pattern = self.pattern if layers >= len(self.pattern) else tuple(dict.fromkeys(self.pattern))
        return replace(self, layers=layers, pattern=pattern)

    def small(self) -> Self:
        """The same structure in two layers, at sizes that suit the simulator."""
        return replace(
            self.cut(2),
            hidden=128,
            inner=192,
            heads=4,
            key_heads=2,
            head_size=self.head_size // 2,
            vocabulary=500,
            positions=2048,
            window=self.window // 8,
            experts=self.experts // 4,
            chosen_experts=self.chosen_experts // 2,
            delta_key_heads=self.delta_key_heads // 8,
            delta_value_heads=self.delta_value_heads // 8,
            delta_head_size=self.delta_head_size // 4,
        )


SHAPES = {
    "llama-3.2-1b": Shape(layers=16, hidden=2048, inner=8192, heads=32, key_heads=8, head_size=64, vocabulary=128256),
    "llama-3.1-8b": Shape(layers=32, hidden=4096, inner=14336, heads=32, key_heads=8, head_size=128, vocabulary=128256),
    "gpt-oss-20b": Shape(
        layers=24,
        hidden=2880,
        inner=2880,
        heads=64,
        key_heads=8,
        head_size=64,
        vocabulary=201088,
        pattern=("window", "attention"),
        rotary_base=150000,
        window=128,
        sinks=True,
        biases=True,
        experts=32,
        chosen_experts=4,
    ),
    # After Qwen3.5-4B, with a plain rotary embedding in place of its multimodal one.
    "gated-delta-4b": Shape(
        layers=32,
        hidden=2560,
        inner=9216,
        heads=16,
        key_heads=4,
        head_size=256,
        vocabulary=248320,
        pattern=("delta", "delta", "delta", "attention"),
        rotary_base=1e7,
        rotary_share=0.25,
        gated_attention=True,
        delta_key_heads=16,
        delta_value_heads=32,
        delta_head_size=128,
    ),
}
