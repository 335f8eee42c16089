"""Threads, forks, the cache of compiled kernels and other CPUs: most need a fresh process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import llm_from_scratch
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.kernels.simd.language.lanes import FEATURES
from llm_from_scratch.kernels.simd.runtime.cores import available_cores
from llm_from_scratch.kernels.simd.runtime.threads import current_pool
from tests.kernels.simd.helpers import SIMD

PACKAGE = Path(llm_from_scratch.__file__).parent
START = """
import logging, os, torch
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.kernels.ops import load_ops
logging.basicConfig(level="INFO")
ops, x = load_ops("simd"), torch.ones(2, 4)
"""


def python(*arguments, cwd=PACKAGE.parent, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000\n"}, True),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files, limited):
    unlimited = available_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cores(tmp_path) == (1 if limited else unlimited)


def test_the_quota_of_any_group_above_the_process_counts(tmp_path):
    (tmp_path / "user/app").mkdir(parents=True)
    (tmp_path / "user/cpu.max").write_text("80000 100000\n")
    (tmp_path / "user/app/cpu.max").write_text("max 100000\n")
    (tmp_path / "own").write_text("1:name=systemd:/\n0::/user/app\n")
    assert available_cores(tmp_path, tmp_path / "own") == 1
    assert available_cores(tmp_path, tmp_path / "none") == available_cores(tmp_path / "empty")


def test_thread_counts_are_clamped_and_restored():
    def counts():
        return current_pool().threads, torch.get_num_threads()

    before = counts()
    with SIMD.use_threads(10_000):
        assert counts()[0] <= os.cpu_count()
        with SIMD.use_threads(1):
            assert counts() == (1, 1)
    assert counts() == before
    with pytest.raises(LLMError, match="at least 1"), SIMD.use_threads(0):
        pass


def test_kernels_are_kept_until_the_vocabulary_changes(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)

    def run():
        script = START + "print(ops.add(3 * x, x)[0, 0])"
        return python("-c", script, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")

    assert run().count("Compiling") == 1
    assert run() == "tensor(4.)\n"
    vocabulary = copy / "kernels/simd/language/vectors.py"
    vocabulary.write_text(vocabulary.read_text().replace('("fadd",', '("fsub",'))
    assert "tensor(2.)" in run()


def test_kernels_run_with_nowhere_to_keep_them(tmp_path):
    (tmp_path / "file").touch()
    output = python("-c", START + "print(ops.add(x, x)[0, 0])", NUMBA_CACHE_DIR=tmp_path / "file")
    assert "set NUMBA_CACHE_DIR" in output
    assert "tensor(2.)" in output


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx2,+fma,+f16c"], ids=["portable", "avx2"])
def test_a_cpu_with_fewer_extensions_gives_the_same_results(features):
    if not set(filter(None, features.split(","))) <= FEATURES:
        pytest.skip("this CPU has fewer still")
    arguments = "-m", "pytest", Path(__file__).parent, "--ignore", __file__
    assert " passed" in python(*arguments, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)
