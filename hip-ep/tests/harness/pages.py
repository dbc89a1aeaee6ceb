"""Reads the examples in the documentation, so that tests run them as written."""

import re

from harness.install import ROOT


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
