"""A published Whisper's encoder, from a spectrogram to states, or its decoder, from tokens and states to scores."""

from pathlib import Path

import torch
import transformers

from models.network import Network, seeded_normal


class Encoder(torch.nn.Module):
    def __init__(self, whisper: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder

    def forward(self, input_features: torch.Tensor) -> torch.Tensor:
        return self.encoder(input_features).last_hidden_state


class Decoder(torch.nn.Module):
    def __init__(self, whisper: torch.nn.Module) -> None:
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, input_ids: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        return self.head(self.decoder(input_ids, encoder_hidden_states=states, use_cache=False).last_hidden_state)


def build(weights: Path, part: str, dtype: str) -> Network:
    attention = "eager" if dtype == "float16" else "sdpa"
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(
        weights.parent, attn_implementation=attention
    )
    whisper.to(getattr(torch, dtype))
    config = whisper.config

    def spectrogram(batch: int) -> dict[str, torch.Tensor]:
        frames = 2 * config.max_source_positions
        return {"input_features": seeded_normal(batch, config.num_mel_bins, frames, dtype=dtype)}

    def tokens_and_states(batch: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(config.vocab_size, (batch, 5), generator=torch.Generator().manual_seed(1))
        return {"input_ids": ids, "states": seeded_normal(batch, 100, config.d_model, dtype=dtype)}

    if part == "encoder":
        axes = {name: {0: "batch_size"} for name in ("input_features", "states")}
        return Network(Encoder(whisper).eval(), spectrogram, "states", axes)
    tokens = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": tokens, "states": {0: "batch_size", 1: "frames"}, "logits": tokens}
    return Network(Decoder(whisper).eval(), tokens_and_states, "logits", axes)
