#!/usr/bin/env python3
"""Write a directory of valid inputs for `hip-onnx-runner -i`. A wrapper for `hip-onnx-runner --gen-inputs`."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


def dimension(text: str) -> str:
    match = re.fullmatch(r"(.+)=(\d+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=INT")
    return f"{match[1]}:{match[2]}"


def find_runner() -> str | None:
    """The runner beside this script, else that of the checkout's installation, else the one on the PATH."""
    here = Path(__file__).resolve().parent
    installation = Path(os.environ.get("HIP_EP_INSTALL_DIR", here.parent.parent / "install"))
    folders = [str(here), str(installation / "bin"), *os.get_exec_path()]
    return shutil.which("hip-onnx-runner", path=os.pathsep.join(folders))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--out-dir", type=Path, help="default: <stem>_inputs beside the model")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("-D", "--dim", type=dimension, action="append", default=[], metavar="NAME=INT")
    args = parser.parse_args()
    if not args.model.is_file():
        sys.exit(f"Model not found: {args.model}")
    runner = find_runner()
    if runner is None:
        sys.exit("hip-onnx-runner not found; run `cargo xtask build`, or put it on the PATH")

    folder = args.out_dir or args.model.with_name(f"{args.model.stem}_inputs")
    common = [f"--model={args.model}", *(f"--free-dim={dim}" for dim in args.dim)]
    command = [runner, *common, f"--seed={args.seed}", f"--gen-inputs={folder}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if done.returncode != 0:
        return 2
    use = shlex.join(["hip-onnx-runner", *common, f"--input-dir={folder}"])
    readme = f"Inputs for {args.model.name}, made with seed {args.seed}. To run them:\n  {use}\n"
    (folder / "README.txt").write_text(f"{readme}\n{done.stdout}", encoding="utf-8")
    print(done.stdout, readme, sep="\n", end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
