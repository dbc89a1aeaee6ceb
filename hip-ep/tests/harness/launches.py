"""Reads the counters that the simulator writes for each launch. docs/simulator.md lists them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Launch = dict[str, Any]


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Gives a list that holds, once the block ends, the launches that the simulator ran in it."""
    path = Path(os.environ["HIP_EP_SIM_STATS"])
    path.touch()
    launches: list[Launch] = []
    with path.open() as file:
        file.seek(0, os.SEEK_END)
        yield launches
        launches.extend(json.loads(line) for line in file)
