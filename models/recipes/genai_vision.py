"""A small vision-language model with seeded weights, as a folder for onnxruntime-genai.

It is a LLaVA, with a SigLIP tower and a Llama, that takes its images as Gemma 3 does. genai's builder makes only the
decoder, so PyTorch exports the other two parts.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from models import genai
from models.network import Network, seed_vectors, seeded_normal

START, IMAGE, END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
# genai's processor gives every image this many tokens.
IMAGE_TOKENS = 256
WIDTH, PIXELS = 64, 64
SIZES = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }}: "
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    f"{{% if part['type'] == 'image' %}}{START}{{% else %}}{{{{ part['text'] }}}}{{% endif %}}"
    "{% endfor %}{% endif %}\n{% endfor %}assistant: "
)


class Vision(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"num_hidden_layers": 1, "image_size": PIXELS, "patch_size": 4, "vision_use_head": False}
        self.tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**SIZES, **sizes))
        self.projector = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.projector(self.tower(pixel_values).last_hidden_state)


class Embedding(nn.Module):
    def __init__(self, table: nn.Module, image_token: int) -> None:
        super().__init__()
        self.table, self.image_token = table, image_token

    def forward(self, input_ids: Tensor, image_features: Tensor) -> Tensor:
        words = self.table(input_ids)
        return words.masked_scatter((input_ids == self.image_token)[..., None].expand_as(words), image_features)


def write_decoder(folder: Path) -> Embedding:
    special = [START, IMAGE, END]
    vocabulary = genai.byte_vocabulary(*special)
    tokenizer = transformers.GPT2Tokenizer(
        vocab=vocabulary, merges=[], chat_template=CHAT_TEMPLATE, extra_special_tokens=special
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "num_hidden_layers": 2, "num_key_value_heads": 1}
    # The weights are large enough for what it sees to decide what it says.
    config = transformers.LlamaConfig(bos_token_id=0, eos_token_id=0, initializer_range=0.2, **SIZES, **sizes)
    model = transformers.LlamaForCausalLM(config)
    genai.keep_to_letters(model.lm_head, vocabulary)
    model.save_pretrained(folder)
    return Embedding(model.get_input_embeddings(), vocabulary[IMAGE])


def export_parts(vision: Vision, embedding: Embedding, folder: Path) -> None:
    features = {0: "images", 1: "image_tokens"}
    Network(
        vision.half().eval(),
        lambda batch: {"pixel_values": seeded_normal(batch, 3, PIXELS, PIXELS, dtype="float16")},
        "image_features",
        {"pixel_values": {0: "images"}, "image_features": features},
    ).export(folder / "vision.onnx")
    Network(
        embedding.half().eval(),
        lambda batch: {
            "input_ids": torch.full((1, batch * IMAGE_TOKENS), embedding.image_token),
            "image_features": seeded_normal(batch, IMAGE_TOKENS, WIDTH, dtype="float16"),
        },
        "inputs_embeds",
        {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "inputs_embeds")} | {"image_features": features},
    ).export(folder / "embedding.onnx")


def describe_parts(folder: Path) -> None:
    steps: dict[str, dict[str, object]] = {
        "DecodeImage": {"color_space": "RGB"},
        "Resize": {"interpolation": "CUBIC", "width": PIXELS, "height": PIXELS, "keep_aspect_ratio": 0},
        "Rescale": {},
        "Normalize": {"mean": [0.5] * 3, "std": [0.5] * 3},
        "Permute3D": {"dims": [2, 0, 1]},
    }
    transforms = [{"operation": {"name": kind, "type": kind, "attrs": attrs}} for kind, attrs in steps.items()]
    processor = {"processor": {"name": "gemma_3_image_processing", "transforms": transforms}}
    (folder / "processor_config.json").write_text(json.dumps(processor, indent=4) + "\n", "utf-8")
    path = folder / "genai_config.json"
    config = json.loads(path.read_text("utf-8"))
    # Published folders have both kinds of part: one with providers of its own, and one that follows the decoder.
    vision = {"filename": "vision.onnx", "session_options": config["model"]["decoder"]["session_options"]}
    config["model"] |= {"type": "gemma3", "vision": vision, "embedding": {"filename": "embedding.onnx"}}
    path.write_text(json.dumps(config, indent=4) + "\n", "utf-8")


def build(source: None, folder: Path, precision: str) -> None:
    torch.manual_seed(0)
    seed_vectors(vision := Vision())
    with tempfile.TemporaryDirectory() as scratch:
        embedding = write_decoder(Path(scratch))
        genai.run_builder(Path(scratch), folder, precision, "exclude_embeds=true")
    export_parts(vision, embedding, folder)
    describe_parts(folder)
