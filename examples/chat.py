"""Chat with an onnxruntime-genai model folder on hip-ep. Each reply is followed by its speed, on stderr."""

import argparse
import itertools
import json
import operator
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnxruntime_genai as og

# For a clone. An installed wheel comes first.
sys.path.append(str(Path(__file__).resolve().parents[1] / "hip-ep" / "python"))
import onnxruntime_ep_hip as hip

Message = Mapping[str, object]

# What stands for an image, in the families whose chat templates take only text.
IMAGE_TAGS = dict.fromkeys(["phi3v", "phi4mm"], "<|image_{}|>\n") | {"mistral3": "[IMG]"}
IMAGE_TAGS |= dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "fara"], "<|vision_start|><|image_pad|><|vision_end|>")


def open_model(folder: Path, as_amdgpu: bool) -> og.Model:
    if not as_amdgpu:
        return og.Model(hip.genai_config(folder))
    config = og.Config(str(folder))
    config.clear_providers()
    config.append_provider("AMDGPU")
    config.set_provider_option("AMDGPU", "profile", "hip")
    return og.Model(config)


class Chat:
    def __init__(self, model: og.Model, context: int | None, system: str | None, images: list[Path]) -> None:
        self.model, self.tokenizer, self.parameters = model, og.Tokenizer(model), og.GeneratorParams(model)
        self.context = context or min(int(self.parameters.get_search_options()["max_length"]), 4096)
        self.parameters.set_search_options(max_length=self.context)
        self.generator = og.Generator(model, self.parameters)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.images = og.Images.open(*map(str, images)) if images else None
        self.processor = model.create_multimodal_processor() if images else None
        # The images go with the first question.
        self.unshown = len(images)
        # onnxruntime-genai looks at images only in a generator's first prompt, so that much must be kept.
        self.least_kept = 1

    def ask(self, question: str) -> Message:
        count, self.unshown = self.unshown, 0
        if tag := IMAGE_TAGS.get(self.model.type):
            return {"role": "user", "content": "".join(tag.format(n + 1) for n in range(count)) + question}
        parts = [*[{"type": "image"}] * count, {"type": "text", "text": question}]
        return {"role": "user", "content": parts if count else question}

    def prompt(self, messages: list[Message]) -> int:
        """Feeds the part of the conversation that the cache lacks, and returns its number of tokens."""
        text = self.tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        inputs = self.processor(text, images=self.images) if self.processor else None
        tokens = (self.tokenizer.encode(text) if inputs is None else inputs["input_ids"].as_numpy()[0]).tolist()
        if len(tokens) >= self.context:
            raise ValueError(f"the conversation has {len(tokens)} tokens, and --context is {self.context}")
        if held := self.generator.get_sequence(0).tolist() if self.generator.token_count() else []:
            # A template may rewrite earlier turns, and a reply's text may be split into other tokens than it came as.
            kept = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, held, tokens[:-1])))
            if kept >= self.least_kept and self.go_on(kept, tokens[kept:]):
                return len(tokens) - kept
            # The old cache goes before the new one comes.
            del self.generator
            self.generator = og.Generator(self.model, self.parameters)
        if inputs is None:
            self.generator.append_tokens(tokens)
        else:
            self.generator.set_inputs(inputs)
            self.least_kept = len(tokens)
        return len(tokens)

    def go_on(self, kept: int, tokens: list[int]) -> bool:
        """onnxruntime-genai refuses to rewind a recurrent state, and on its AMDGPU route to append."""
        try:
            if kept < self.generator.token_count():
                self.generator.rewind_to(kept)
            self.generator.append_tokens(tokens)
        except RuntimeError:
            return False
        return True

    def reply(self, question: str, limit: int) -> None:
        messages, start = [*self.messages, self.ask(question)], time.perf_counter()
        prompted, stream = self.prompt(messages), self.tokenizer.create_stream()
        pieces: list[str] = []
        times: list[float] = []
        while len(times) < limit:
            self.generator.generate_next_token()
            times.append(time.perf_counter())
            # The token that ends a reply is not part of it, but the one that fills the context is.
            if not self.generator.is_done() or self.generator.token_count() == self.context:
                pieces.append(stream.decode(self.generator.get_next_tokens()[0]))
                print(pieces[-1], end="", flush=True)
            if self.generator.is_done():
                break
        print(flush=True)
        self.messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
        speed = f", then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
        print(f"[{prompted} prompt tokens, first token in {times[0] - start:.3f} s{speed}]", file=sys.stderr)


def typed_questions() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds genai_config.json")
    parser.add_argument("--prompt", action="append", help="ask this, not the lines of stdin; repeat it for more turns")
    parser.add_argument("--image", action="append", type=Path, default=[], help="show this with the first question")
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--max-tokens", type=positive, default=512, help="the longest reply (default: 512)")
    parser.add_argument("--context", type=positive, help="the cache's length (default: the model's, up to 4096)")
    args = parser.parse_args()

    if not (args.folder / "genai_config.json").is_file():
        sys.exit(f"error: {args.folder} has no genai_config.json")
    if missing := [image for image in args.image if not image.is_file()]:
        sys.exit(f"error: there is no image {missing[0]}")
    amdgpu = os.environ.get("AMDGPU_EP_PATH")
    if not Path(library := amdgpu or hip.get_library_path()).is_file():
        sys.exit(f"error: there is no {library}; run `cargo xtask build`, or set AMDGPU_EP_PATH")
    sees = "vision" in json.loads((args.folder / "genai_config.json").read_text("utf-8-sig")).get("model", {})
    if args.image and not sees:
        sys.exit(f"error: the model in {args.folder} takes no images")
    if amdgpu and sees:
        sys.exit("error: onnxruntime-genai cannot run a vision model on its AMDGPU route; unset AMDGPU_EP_PATH")
    chat = Chat(open_model(args.folder, bool(amdgpu)), args.context, args.system, args.image)
    for question in args.prompt or typed_questions():
        chat.reply(question, args.max_tokens)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
