"""Building the emulators' C files with the system's compiler, and starting Python with them."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def needs(program):
    """The path of a program. The test is skipped without it."""
    return shutil.which(program) or pytest.skip(f"needs {program}")


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="emulators-")


@cache
def build(source, *flags, compiler="cc"):
    """The path of what a file in this folder compiles to. It lasts as long as this process."""
    built = Path(tempfile.mkdtemp(dir=_folder().name), source).with_suffix("")
    command = [needs(compiler), "-O2", "-Wall", HERE / source, "-o", built, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return built


def run_python(variables, *arguments, capture_output=True):
    """Run Python in the repository's root, with these variables set, or unset if they are None."""
    command, merged = [sys.executable, *map(str, arguments)], os.environ | variables
    environment = {name: value for name, value in merged.items() if value is not None}
    return subprocess.run(
        command, cwd=HERE.parents[1], env=environment, capture_output=capture_output, text=True
    )
