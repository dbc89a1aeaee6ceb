"""Chat with an onnxruntime-genai model folder on hip-ep. Each reply is followed by its speed, on stderr."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import onnxruntime_genai as og

INSTALL = Path(os.environ.get("HIP_EP_INSTALL_DIR", Path(__file__).resolve().parents[1] / "install"))
LIBRARY = INSTALL / ("bin/hipgpu.dll" if sys.platform == "win32" else "lib/libhipgpu.so")


class Chat:
    def __init__(self, folder: Path, context: int | None, system: str | None) -> None:
        config = og.Config(str(folder))
        config.clear_providers()
        config.append_provider("AMDGPU")
        config.set_provider_option("AMDGPU", "profile", "hip")
        self.model = og.Model(config)
        self.tokenizer = og.Tokenizer(self.model)
        self.parameters = og.GeneratorParams(self.model)
        self.context = context or min(int(self.parameters.get_search_options()["max_length"]), 4096)
        self.parameters.set_search_options(max_length=self.context)
        self.generator = og.Generator(self.model, self.parameters)
        self.messages = [{"role": "system", "content": system}] if system else []

    def prompt(self, messages: list[dict[str, str]]) -> int:
        """Feeds the whole conversation, and returns its number of tokens."""
        text = self.tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        tokens = self.tokenizer.encode(text)
        if len(tokens) >= self.context:
            raise ValueError(f"the conversation has {len(tokens)} tokens, and --context is {self.context}")
        # On this provider, onnxruntime-genai appends only to an empty sequence.
        if self.generator.token_count():
            self.generator.rewind_to(0)
        self.generator.append_tokens(tokens)
        return len(tokens)

    def reply(self, question: str, limit: int) -> None:
        messages, start = [*self.messages, {"role": "user", "content": question}], time.perf_counter()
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
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--max-tokens", type=positive, default=512, help="the longest reply (default: 512)")
    parser.add_argument("--context", type=positive, help="the cache's length (default: the model's, up to 4096)")
    args = parser.parse_args()

    if not (args.folder / "genai_config.json").is_file():
        sys.exit(f"error: {args.folder} has no genai_config.json")
    library = Path(os.environ.setdefault("AMDGPU_EP_PATH", str(LIBRARY.absolute())))
    if not library.is_file():
        sys.exit(f"error: there is no {library}; run `cargo xtask build`, or set AMDGPU_EP_PATH")
    chat = Chat(args.folder, args.context, args.system)
    for question in args.prompt or typed_questions():
        chat.reply(question, args.max_tokens)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
