"""Measures the host memory of a process that is not a file mapping. As a script, it is the sampler."""

import os
import re
import select
import subprocess
import sys
from pathlib import Path
from typing import Self


def unmapped_bytes(process: int) -> int | None:
    """Resident anonymous and shared memory, where `/proc` tells."""
    for file, fields in [("status", "RssAnon|RssShmem"), ("smaps", "Anonymous")]:
        path = Path(f"/proc/{process}/{file}")
        if path.exists() and (sizes := re.findall(rf"^(?:{fields}):\s+(\d+) kB", path.read_text(), re.MULTILINE)):
            return 1024 * sum(map(int, sizes))
    return None


class Growth:
    """The peak growth within a `with` block. Another process samples it, since the block may hold Python's lock."""

    bytes: int | None = None

    def __enter__(self) -> Self:
        self._before = unmapped_bytes(os.getpid())
        if self._before is not None:
            command = [sys.executable, __file__, str(os.getpid())]
            self._sampler = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._sampler.stdout
            self._sampler.stdout.readline()
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            self.bytes = int(self._sampler.communicate(b"stop\n")[0]) - self._before


def sample(process: int) -> None:
    """Prints a line when ready, and the peak once a line arrives."""
    print(flush=True)
    peak, stopped = 0, False
    while not stopped:
        stopped = bool(select.select([sys.stdin], [], [], 0.005)[0])
        peak = max(peak, unmapped_bytes(process) or 0)
    print(peak)


if __name__ == "__main__":
    sample(int(sys.argv[1]))
