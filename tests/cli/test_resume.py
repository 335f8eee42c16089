"""Finished work outlives signals, crashes, full disks and second runs."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_from_scratch import LLM, LLMError, SamplingParams
from llm_from_scratch.cli.prompts_file import Entry
from llm_from_scratch.cli.results_file import ResultsFile, as_bytes, journal_of

# What version 0.1.0 (commit 62e0eea) left after Ctrl-C, given the `flags` fixture.
RELEASED = Path(__file__).parent / "released"

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and devices")


def saved(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def write_prompts(file, lengths):
    lines = [{"prompt": f"Prompt {i}", "max_tokens": n} for i, n in enumerate(lengths)]
    file.write_text("\n".join(map(json.dumps, lines)))


@pytest.fixture
def source(tmp_path):
    """Its lines finish in the order 1, 3, 4, 2."""
    write_prompts(file := tmp_path / "prompts.jsonl", [1, 9, 2, 3])
    return file


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(command, flags, source, output):
    return lambda *more: command("generate", "--input", source, "--output", output, *flags, *more)


def ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture
def after(monkeypatch):
    """Have the next run do something once it has handed over `count` completions."""
    as_completed = LLM.as_completed

    def arrange(count, act):
        def once(self, prompts, params):
            monkeypatch.setattr(LLM, "as_completed", as_completed)
            finishing = as_completed(self, prompts, params)
            yield from itertools.islice(finishing, count)
            act()
            yield from finishing

        monkeypatch.setattr(LLM, "as_completed", once)

    return arrange


def test_resume_runs_only_the_rest_and_leaves_nothing_behind(run, output, after, streamed):
    run("--logprobs", 2)
    whole = output.read_bytes()
    output.unlink()
    after(2, ctrl_c)
    assert run("--logprobs", 2).status == 130
    streamed.clear()
    outcome = run("--logprobs", 2, "--resume", "--max-num-seqs", 4)
    assert (outcome.status, streamed) == (0, ["Prompt 1", "Prompt 3"])
    assert "2 of 4 lines were already done" in outcome.err
    for record, line in zip(saved(output), whole.splitlines(), strict=True):
        expected = json.loads(line)
        assert record.pop("logprobs") == [
            pytest.approx(each, abs=1e-4) for each in expected.pop("logprobs")
        ]
        assert record == expected
    assert sorted(os.listdir(output.parent)) == ["out.jsonl", "prompts.jsonl"]


def test_a_record_that_waits_its_turn_is_already_on_disk(run, output, after, tmp_path, streamed):
    copy = tmp_path / "as-a-kill-leaves-it"

    def snapshot():
        shutil.copy(output, copy)
        shutil.copy(journal_of(output), journal_of(copy))

    after(3, snapshot)
    run("--temperature", 1)  # with no seed
    streamed.clear()
    assert run("--temperature", 1, "--output", copy, "--resume").status == 0
    assert (streamed, copy.read_bytes()) == (["Prompt 1"], output.read_bytes())


def test_with_no_seed_each_line_and_each_run_differs(run, source, output):
    source.write_text('{"prompt": "a"}\n' * 2)
    answers = set()
    for _ in range(2):
        run("--temperature", 100)
        answers |= {tuple(record["token_ids"]) for record in saved(output)}
    assert len(answers) == 4


def test_a_file_of_the_first_release_is_resumed(run, output, tmp_path, streamed):
    released = ["--input", RELEASED / "prompts.jsonl"]
    before = (RELEASED / "results.jsonl").read_bytes()
    output.write_bytes(before)
    assert run(*released, "--resume").status == 1  # line 3 is bad
    assert streamed == ["A long answer", "Another long answer"]
    run(*released, "--output", whole := tmp_path / "whole.jsonl")
    assert output.read_bytes() == whole.read_bytes()
    assert set(before.splitlines()) < set(whole.read_bytes().splitlines())


def test_resume_starts_a_new_file_and_needs_no_model_for_a_finished_one(run, output):
    assert run("--resume").status == 0
    whole = output.read_bytes()
    assert run("--resume", "--model", "./no/such/folder").status == 0
    assert (output.read_bytes(), len(saved(output))) == (whole, 4)


def test_a_mended_line_runs_on_resuming(run, source, output, streamed):
    source.write_text('{"promt": "a"}\n{"prompt": "b"}')
    assert [run().status, run("--resume").status] == [1, 1]
    source.write_text('{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}')
    assert (run("--resume").status, streamed) == (0, ["b", "a", "c"])
    assert [record["finish_reason"] for record in saved(output)] == ["length"] * 3


def test_another_run_is_not_resumed(run, source, output, after):
    after(2, ctrl_c)
    run()
    before = output.read_bytes()
    assert "was started with --temperature 0.0" in run("--resume", "--temperature", 1).err
    assert "was started without --chat" in run("--resume", "--chat").err
    assert "without --kv-cache-dtype" in run("--resume", "--kv-cache-dtype", "int8").err
    source.write_text(source.read_text().replace("Prompt 2", "Other"))
    assert "line 3" in run("--resume").err
    assert output.read_bytes() == before
    output.write_text("My notes")
    assert "is not a result" in run("--resume").err
    assert output.read_text() == "My notes"


def test_replaced_results_are_kept_and_can_still_be_resumed(run, output, after):
    after(2, ctrl_c)
    run()
    interrupted, first, second = output.read_bytes(), f"{output}.old-1", f"{output}.old-2"
    assert f"kept as {first}" in run().err
    assert f"kept as {second}" in run().err
    assert Path(first).read_bytes() == interrupted
    assert "2 of 4" in run("--output", first, "--resume").err
    assert Path(first).read_bytes() == Path(second).read_bytes() == output.read_bytes()


def test_a_run_that_left_no_results_leaves_nothing_to_keep(run, output):
    output.touch()
    journal_of(output).write_bytes(as_bytes({"settings": {}, "seed": 1}))
    assert run("--resume").status == 0
    assert sorted(os.listdir(output.parent)) == ["out.jsonl", "prompts.jsonl"]


def test_two_runs_cannot_write_one_file(run, output):
    with FileLock(f"{output}.lock"):
        assert "Another run is writing" in run("--resume").err
    assert not output.exists()


@settings(max_examples=25)
@given(st.permutations(range(1, 7)), st.lists(st.tuples(*[st.floats(0, 1)] * 2), max_size=3))
def test_any_crashes_end_in_the_whole_file(tmp_path_factory, order, crashes):
    """Each run loses the ends of both files, from any byte, as when the power fails."""
    path = tmp_path_factory.mktemp("crash") / "out.jsonl"
    entries = [Entry(line, SamplingParams(), "é\ud800\u2028") for line in sorted(order)]
    records = {e.line: {"line": e.line, "prompt": e.prompt, "finish_reason": ""} for e in entries}
    for shares in [*crashes, ()]:
        results = ResultsFile(path, entries, {})
        results.recover()
        with results.open({}) as write:
            for line in order:
                if line not in results.finished:
                    write(records[line])
            files = {file: file.read_bytes() for file in (path, journal_of(path))}
        for (file, data), share in zip(files.items(), shares, strict=False):
            start = data.index(b"\n") if file != path else 0  # the journal's first line is synced
            file.write_bytes(data[: max(start, round(share * len(data)))])
    assert path.read_bytes() == b"".join(map(as_bytes, records.values()))


@linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_sends_what_was_finished_to_stdout(command, flags, source, after, capsys, name):
    number = signal.Signals[name]
    before = signal.signal(number, signal.SIG_DFL)
    after(3, lambda: signal.raise_signal(number))
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            command("generate", "--input", source, *flags)
        lines = capsys.readouterr().out.split("\n")[:-1]
        assert [json.loads(line)["line"] for line in lines] == [1, 3, 4]

        signal.signal(number, signal.SIG_IGN)  # as nohup does
        after(3, lambda: signal.raise_signal(number))
        assert len(command("generate", "--input", source, *flags).records) == 4
    finally:
        signal.signal(number, before)


@pytest.fixture
def read_only_folder(output, source, monkeypatch):
    """The folder of `output`, which holds an earlier and longer file."""
    output.write_text("earlier\n" * 1000)
    output.parent.chmod(0o555)
    access = os.access  # which tells root that it may write anywhere
    monkeypatch.setattr(os, "access", lambda path, how: path != output.parent and access(path, how))
    yield output.parent
    output.parent.chmod(0o755)


def test_a_writable_file_in_a_read_only_folder_is_overwritten(run, output, read_only_folder):
    before = set(read_only_folder.iterdir())
    outcome = run()
    assert outcome.status == 0, outcome.err
    assert "overwritten, with no journal" in outcome.err
    assert [record["line"] for record in saved(output)] == [1, 2, 3, 4]
    assert set(read_only_folder.iterdir()) == before


@pytest.mark.usefixtures("read_only_folder")
@pytest.mark.parametrize(
    ("more", "cause"), [(["--resume"], "keeps its journal"), (["--max-model-len", 2], "No line")]
)
def test_a_run_that_is_refused_leaves_such_a_file_alone(run, output, more, cause):
    outcome = run(*more)
    assert (outcome.status, output.read_text()) == (1, "earlier\n" * 1000)
    assert cause in outcome.err


@linux
def test_a_file_that_the_shell_opened_is_added_to_and_never_moved(run, output, source):
    output.write_text('{"line": 0}\n')
    with output.open("a") as file:
        assert run("--output", f"/dev/fd/{file.fileno()}").status == 0
    assert [record["line"] for record in saved(output)] == [0, 1, 2, 3, 4]
    assert set(output.parent.iterdir()) == {output, source}
    assert [record["line"] for record in run("--output", "/dev/stdout").records] == [1, 2, 3, 4]


@linux
def test_a_full_disk_is_named(run, command, flags, source, monkeypatch):
    outcome = run("--output", "/dev/full")
    assert outcome.status == 1
    assert "Cannot write to /dev/full: No space left" in outcome.err
    for args in (["--input", source], ["Hi"]):
        with open("/dev/full", "w") as full:
            monkeypatch.setattr(sys, "stdout", full)
            assert "Cannot write to stdout: No space" in command("generate", *args, *flags).err


@linux
def test_a_run_that_filled_the_disk_is_resumed(tmp_path):
    import resource

    entries = [Entry(line, SamplingParams(), "a") for line in range(1, 9)]
    records = [{"line": e.line, "prompt": "a", "finish_reason": "stop"} for e in entries]
    path, limits = tmp_path / "out.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)

    def resume(room):
        results = ResultsFile(path, entries, {})
        results.recover()
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with results.open({}) as write:
                for record in records[len(results.finished) :]:
                    write(record)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return len(results.finished)

    with pytest.raises(LLMError, match=r"Cannot write to .*out\.jsonl.*--resume"):
        resume(room=3 * len(as_bytes(records[0])) + 5)
    assert (resume(room=limits[0]), saved(path)) == (3, records)


def test_the_run_goes_on_without_stderr(command, flags, source, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as broken:
        for stderr in (broken, None):
            monkeypatch.setattr(sys, "stderr", stderr)
            outcome = command("generate", "--input", source, *flags)
            assert (outcome.status, len(outcome.records)) == (0, 4)
    sys.stderr.close()


def test_only_a_terminal_gets_a_bar(run, monkeypatch):
    assert "\r" not in run().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "4/4" in run().err


@linux
@pytest.mark.slow
def test_ten_thousand_prompts_killed_at_random_end_as_one_whole_run(flags, source, tmp_path):
    chance, output, whole = random.Random(0), tmp_path / "out.jsonl", tmp_path / "whole.jsonl"
    write_prompts(source, [400] + [chance.choice([1, 1, 1, 2, 3, 9]) for _ in range(9_999)])
    # There is no seed. Few candidates make it unlikely that rounding decides a draw.
    sampling = ["--temperature", "1", "--top-k", "2"]
    line = [sys.executable, "-m", "llm_from_scratch", "generate", "--input", source, *flags]
    line += [*sampling, "--resume", "--output"]

    def finished():
        files = filter(Path.exists, (output, journal_of(output)))
        rows = (row for file in files for row in file.read_bytes().split(b"\n")[:-1])
        return {row for row in rows if row.startswith(b'{"line"')}

    ever = set()
    names = ["SIGKILL", "SIGTERM", "SIGKILL", "SIGHUP", "SIGKILL", "SIGINT", "SIGKILL"]
    for name, moment in zip(names, sorted(chance.sample(range(9_000), len(names))), strict=True):
        # A shell starts its background jobs with some signals ignored.
        with subprocess.Popen(["env", "--default-signal", *line, output]) as process:
            while process.poll() is None and len(finished()) <= max(moment, len(ever)):
                time.sleep(chance.uniform(0, 0.1))
            process.send_signal(signal.Signals[name])
        assert process.returncode in (-signal.SIGKILL, 128 + signal.Signals[name])
        assert ever < finished()
        ever = finished()

    # The first line of the journal has the seed that this run drew, and no results.
    journal_of(whole).write_bytes(journal_of(output).read_bytes().partition(b"\n")[0])
    for file in (output, whole):
        subprocess.run([*line, file], check=True)
    assert output.read_bytes() == whole.read_bytes()
    assert ever < set(output.read_bytes().splitlines())
    assert [record["line"] for record in saved(output)] == list(range(1, 10_001))
