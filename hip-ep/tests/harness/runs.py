"""Reads the line that HIPDNN_EP_DEBUG logs for each run."""

import re

# A run that replays one recorded graph, and does nothing else.
ONE_REPLAY = {"launched": 0, "recorded": 0, "replayed": 1, "reads": 0, "allocations": 0}


def logged_runs(log: str) -> list[dict[str, int]]:
    lines = re.findall(r"\[hip-ep\] run \d+: (.*)", log)
    return [{name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", line)} for line in lines]
