"""This package's own command, for a benchmark to run as a user would."""

import sys
from collections.abc import Mapping
from typing import Any


def command_line(subcommand: str, options: Mapping[str, Any]) -> list[str]:
    """`llm-from-scratch` in this Python, with a flag for each option."""
    line = [sys.executable, "-m", "llm_from_scratch", subcommand]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            line.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            line.append(f"--{flag}={value}")
    return line
