"""OpenVINO's own copies of safetensors models, kept in the user's cache."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from llm_from_scratch.bench.gguf_cache import announce, cache_stem
from llm_from_scratch.bench.peers.openvino import NO_TELEMETRY
from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.writers.standin import cache_folder

# Symmetric weights have no zero points to subtract. Some widths need groups of fewer than 128.
FORMATS = {
    "int4": ["--sym", "--ratio=1.0", "--group-size=128", "--group-size-fallback=adjust"],
    "int8": ["--sym"],
    "fp16": [],
}


def nearest_format(type: str) -> str:
    """OpenVINO's counterpart of a type such as Q4_K_M, q8_0 or bfloat16."""
    bits = re.match(r"[IT]?Q(\d)", type.upper())
    return "fp16" if bits is None else "int4" if int(bits[1]) < 6 else "int8"


def cached_openvino(checkpoint: Checkpoint, format: str) -> Path:
    """The model's folder in one of FORMATS, which optimum-intel writes on first use."""
    if checkpoint.format == "GGUF":
        raise LLMError("It converts a model for itself. Give --model the safetensors, with --gguf.")
    folder = cache_folder() / "openvino" / f"{cache_stem(checkpoint)}-{format}"
    if folder.exists():
        return folder
    # It pins transformers, so it is best kept in an environment of its own.
    places = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if not (exporter := shutil.which("optimum-cli", path=places)):
        raise LLMError("It needs optimum-intel to convert the model. Put its optimum-cli on PATH.")
    from llm_from_scratch.writers.to_gguf import whole_file

    announce(folder)
    line = [exporter, "export", "openvino", f"--model={checkpoint.folder}"]
    line += ["--task=text-generation-with-past", "--disable-convert-tokenizer"]
    line += [f"--weight-format={format}", *FORMATS[format]]
    variables = {**os.environ, **NO_TELEMETRY, "HF_HUB_OFFLINE": "1"}
    with whole_file(folder) as draft:
        done = subprocess.run(
            [*line, str(draft)], env=variables, capture_output=True, errors="replace"
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise LLMError(f"optimum-cli failed, with status {done.returncode}. {reason}")
    return folder
