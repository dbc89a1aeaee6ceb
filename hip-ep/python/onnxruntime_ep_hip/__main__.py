"""Helpers for the installed hip-ep."""

import argparse
import sys

from onnxruntime_ep_hip import _hiprtc, get_library_path


def main() -> None:
    parser = argparse.ArgumentParser(prog="hip-ep", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fetch-hiprtc", help="download the kernel compiler, which the simulator needs without ROCm")
    commands.add_parser("library-path", help="print the path of the provider's library")
    if parser.parse_args().command == "library-path":
        print(get_library_path())
        return
    try:
        print(f"hiprtc is in {_hiprtc.fetch()}")
    except (_hiprtc.FetchError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
