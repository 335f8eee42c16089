import json
import os
import shutil
import sys
from importlib.util import find_spec

import pytest

from llm_from_scratch import LLM, LLMError
from llm_from_scratch.bench import ours
from llm_from_scratch.bench.isolate import isolated
from llm_from_scratch.bench.openvino_cache import cached_openvino, nearest_format
from llm_from_scratch.bench.peers import openvino
from llm_from_scratch.bench.workload import Turn, Workload
from llm_from_scratch.checkpoint import open_checkpoint

# Stands for optimum-cli. It keeps what it was given, or fails as the variable FAIL says.
EXPORTER = f"""#!{sys.executable}
import json, os, sys
os.mkdir(sys.argv[-1])
json.dump([sys.argv, dict(os.environ)], open(sys.argv[-1] + "/call.json", "w"))
sys.exit(os.getenv("FAIL"))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_each_type_has_the_format_nearest_in_size():
    types = ["Q4_K_M", "q4_0", "IQ4_XS", "Q6_K", "Q8_0", "BF16", "bfloat16"]
    assert list(map(nearest_format, types)) == ["int4"] * 3 + ["int8"] * 2 + ["fp16"] * 2


def test_a_model_is_exported_once_without_telemetry_and_kept_only_if_whole(
    tiny, tmp_path, monkeypatch
):
    (exporter := tmp_path / "optimum-cli").write_text(EXPORTER)
    exporter.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    checkpoint = open_checkpoint(tiny)
    line, variables = json.loads((cached_openvino(checkpoint, "int4") / "call.json").read_text())
    assert {"--weight-format=int4", f"--model={checkpoint.folder}"} <= set(line)
    assert variables["OPENVINO_TELEMETRY_OPTOUT"] == "1"

    monkeypatch.setenv("FAIL", "No such architecture")
    folder = cached_openvino(checkpoint, "int4")
    with pytest.raises(LLMError, match="No such architecture"):
        cached_openvino(checkpoint, "int8")
    assert list(folder.parent.iterdir()) == [folder]


def test_telemetry_is_off_before_the_import(tmp_path, monkeypatch):
    seen = "import os, sys; seen = os.environ['OPENVINO_TELEMETRY_OPTOUT'], dict(sys.modules)"
    for name in ("openvino", "openvino_genai"):
        (tmp_path / f"{name}.py").write_text(seen)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    try:
        opted_out, modules = openvino.library()[0].seen
    finally:
        for name in ("openvino", "openvino_genai", "openvino_telemetry"):
            sys.modules.pop(name, None)
    assert (opted_out, modules["openvino_telemetry"]) == ("1", None)


def their_answer(folder, prompt, setting):
    player = openvino.Player(folder, Workload(), 100, 1, setting)
    return player.generate(prompt, 4).tokens[0], player.play(Turn(0, 16, 4))


@pytest.mark.slow
@pytest.mark.skipif(
    not (find_spec("openvino_genai") and shutil.which("optimum-cli")), reason="needs OpenVINO"
)
def test_both_engines_are_timed_on_the_same_work(tiny):
    prompt, folder = list(range(5, 25)), cached_openvino(open_checkpoint(tiny), "fp16")
    tokens, timing = isolated(their_answer, folder, prompt, "SDPA, float32")
    assert min(timing.first, timing.rest) > 0
    with LLM(tiny, backend="reference") as llm:
        assert list(ours.stream_tokens(llm, prompt, 4)) == tokens
