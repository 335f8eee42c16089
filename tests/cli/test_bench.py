import json
from pathlib import Path
from statistics import median

import pytest
import torch

from llm_from_scratch import LLMError
from llm_from_scratch.bench import busy, machine, rounds, run, run_gguf
from llm_from_scratch.bench.peers import llama_cpp, transformers
from llm_from_scratch.lab import catalogue
from tests.standins import HAS_TRITON

TOY = ["--prompt-tokens", 20, "--decode-tokens", 4, "--concurrency", 3, "--repeats", 2]
TOY_GGUF = ["--stand-in", "tiny", "--threads", 1, "--prompt-tokens", 20, "--decode-tokens", 4]


class Nearby:
    """A Resident in this process."""

    def __init__(self, make, *args):
        self.resident = make(*args)

    def call(self, method, *args):
        return getattr(self.resident, method)(*args)

    def close(self):
        del self.resident


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves the seconds that each new process takes to import PyTorch."""
    for module in (run, run_gguf, transformers):
        monkeypatch.setattr(module, "isolated", lambda function, *args: function(*args))
    for module in (run, run_gguf):
        monkeypatch.setattr(module, "Resident", Nearby)
    monkeypatch.setattr(busy, "TURN_SECONDS", 0.02)
    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(machine, "PROBE_BYTES", 2**20)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("isolated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_whole_benchmark_at_toy_size(command, tmp_path, monkeypatch, request, isolated):
    if not isolated:
        request.getfixturevalue("in_this_process")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    engine = ["--threads", 1, "--backend", "auto" if isolated else "reference"]
    outcome = command("bench", "--stand-in", "tiny", "--json", "--busy", 1, *engine, *TOY)
    report = json.loads(outcome.out)
    ours, [peer] = report["ours"], report["peers"]
    assert (outcome.status, report["stand_in"], ours["threads"]) == (0, True, 1)
    assert report["model"] == "tiny"
    assert peer["runs"][0]["dtype"] == "float32"

    [decode] = [row for row in report["comparisons"] if row["measure"] == "decode"]
    assert decode["ratio"] == ours["decode"] / max(run["decode"] for run in peer["runs"])
    assert len(report["comparisons"]) >= 11
    quiet, theirs = report["comparisons"][-2:]
    assert quiet["measure"] == theirs["measure"] == "decode beside 1 busy process"
    assert (quiet["against"], theirs["against"].split(",")[0]) == ("quiet", "transformers")
    assert all(row["ratio"] > 0 for row in report["comparisons"])


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_triton_on_the_cpu_takes_turns_with_simd(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    engine = ["--threads", 1, "--backend", "triton", "--device", "cpu"]
    report = json.loads(command("bench", "--stand-in", "tiny", "--json", *engine, *TOY).out)
    *_, prefill, decode, compiling = report["comparisons"]
    for row, measure in ((prefill, "prefill"), (decode, "decode")):
        assert (row["measure"], row["against"]) == (measure, "the simd back end")
        assert len(row["rounds"]) == 2
        assert row["ratio"] == median(row["rounds"])
    assert (compiling["measure"], compiling["unit"]) == ("compiling at a first start", "s")
    assert compiling["ours"] > 0


@pytest.mark.usefixtures("in_this_process")
def test_the_table_stands_when_a_peer_is_missing_or_fails(command, bare, monkeypatch):
    def fail(*args):
        raise LLMError("It ran out of memory.")

    monkeypatch.setattr(run, "PEERS", {"no_such_engine": fail, "transformers": fail})
    outcome = command("bench", "--model", bare, "--backend", "reference", "--threads", 1, *TOY)
    assert outcome.status == 0
    for expected in (
        "a stand-in",
        "\nprefill ",
        "\ndecode ",
        "3 requests at once",
        "no_such_engine is not installed",
        "transformers could not be timed. It ran out of memory.",
    ):
        assert expected in outcome.out


@pytest.fixture
def gguf_folder(tmp_path, monkeypatch):
    pytest.importorskip("gguf")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "llm_from_scratch" / "gguf"


@pytest.mark.usefixtures("in_this_process")
def test_a_gguf_table_stands_without_a_fair_peer(command, gguf_folder, monkeypatch):
    def conda_build():
        llama_cpp.require_features("CPU : SSE3 = 1", {"avx2": True})

    monkeypatch.setattr(llama_cpp, "native_build", conda_build)
    flags = ["--gguf", "f16", "--backend", "reference", "--long-context", 64, "--busy", 2]
    outcome = command("bench", *TOY_GGUF, *flags)
    assert outcome.status == 0
    for expected in (
        "tiny as F16 (a stand-in, with random weights)\nF16 weights",
        "\nprefill ",
        "\ndecode after 64 tokens ",
        "\nprefill beside 2 busy processes ",
        "the file",
        "llama.cpp was not timed. It was built without AVX2",
    ):
        assert expected in outcome.out

    [file] = gguf_folder.iterdir()
    flags = ["--model", file, "--backend", "reference", "--no-peers", "--json"]
    report = json.loads(command("bench", *TOY_GGUF[2:], *flags).out)
    rows = {row["measure"]: row for row in report["comparisons"]}
    assert report["stand_in"]
    assert rows["peak memory"]["theirs"] == file.stat().st_size
    assert len(rows["weights read in decode"]["rounds"]) == report["workload"]["repeats"] == 5
    assert "The long context was not timed" in report["notes"][0]  # the toy has room for 512

    assert "is for GGUF files" in command("bench", *TOY_GGUF, "--long-context", 64).err
    assert "a GGUF file already" in command("bench", "--model", file, "--gguf", "F16").err
    assert "Leave out --concurrency" in command("bench", "--model", file, "--concurrency", 2).err


@pytest.mark.slow
def test_a_whole_benchmark_beside_llama_cpp(command, gguf_folder):
    pytest.importorskip("llama_cpp")
    assert "no type 'Q9'" in command("bench", *TOY_GGUF, "--gguf", "Q9").err
    assert not gguf_folder.exists()

    flags = ["--gguf", "Q4_0", "--long-context", 64, "--repeats", 3, "--json"]
    report = json.loads(command("bench", *TOY_GGUF, *flags).out)
    [peer], rows = report["peers"], {row["measure"]: row for row in report["comparisons"]}
    assert report["stand_in"]
    assert len(peer["runs"]) == 4
    assert report["ours"]["dtype"].startswith("Q4_0")
    assert peer["system_info"].startswith("CPU")
    _, *theirs = report["rates"]["decode"].values()
    assert rows["decode"]["theirs"] == max(median(each) for each in theirs if len(each) == 3)
    assert all(run["peak_resident_bytes"] < 200e6 for run in peer["runs"])  # it has no PyTorch
    for measure in ("prefill", "decode", "prefill after 64 tokens", "decode after 64 tokens"):
        assert len(rows[measure]["rounds"]) == 3
        assert rows[measure]["ratio"] == median(rows[measure]["rounds"])


@pytest.mark.slow
def test_both_engines_lose_the_same_to_quantisation(command, smollm2, gguf_folder):
    pytest.importorskip("llama_cpp")
    flags = ["--model", smollm2, "--kl", Path(__file__).parents[1] / "canal.txt", "--json"]
    report = json.loads(command("bench", *flags, "--gguf", "Q4_0").out)
    assert report["tokens"] == 512
    assert 0 < report["ours"] == pytest.approx(report["theirs"], rel=0.1)


@pytest.mark.slow
def test_a_second_start_finds_the_kernels_of_the_first(command, tiny, bare):
    assert "has no tokenizer" in command("bench", "--start", "--model", bare).err
    outcome = command("bench", "--start", "--model", tiny, "--repeats", 1, "--json")
    [first], [second] = json.loads(outcome.out)["starts"].values()
    assert 0 < second["first_token"] < first["first_token"] < first["exit"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--repeats", 0], "repeats"),
        (["--kl", "text.txt"], "and --gguf"),
        (["--kl", "missing.txt", "--gguf", "F16"], "missing.txt"),
        (["--busy", 1, 0], "1 to 256"),
        (["--busy", 1, "--http"], "Leave out --http"),
        (["--start", "--decode-tokens", 4], "Give it only"),
        (["--long-context", -1], "long_context"),
        (["--kernels", "--gguf", "F16"], "sizes of its own"),
        (["--stand-in", "big"], "llama-3.2-1b"),
        (["--kernels", "--device", "cpu"], "needs a CUDA GPU"),
        (["--kernels", "--repeats", 2], "sizes of its own"),
    ],
)
def test_refusals(command, args, cause):
    outcome = command("bench", *args)
    assert (outcome.status, outcome.out) == (1, "")
    assert cause in outcome.err


@pytest.mark.usefixtures("in_this_process")
def test_kernel_timings_keep_going_past_a_wrong_kernel(command, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(catalogue, "KERNELS", catalogue.KERNELS[1:3])
    monkeypatch.setattr("llm_from_scratch.core.kernels.triton.add.add", torch.sub)
    outcome = command("bench", "--kernels", "--stand-in", "tiny", "--json")
    rows = json.loads(outcome.out)["kernels"]
    assert outcome.status == 1
    assert [(row["kernel"], bool(row["problems"])) for row in rows] == [
        ("add", True),
        ("rms_norm", False),
    ] * len(catalogue.PHASES)
    assert all(row["seconds"] > 0 and row["torch_seconds"] > 0 for row in rows)
