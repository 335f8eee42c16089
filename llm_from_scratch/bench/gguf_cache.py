"""GGUF copies of safetensors models, kept in the user's cache."""

import hashlib
import logging
from importlib.util import find_spec
from pathlib import Path

from llm_from_scratch.bench.isolate import isolated
from llm_from_scratch.bench.peers import llama_cpp_binding
from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.writers.standin import cache_folder

FLOATS = ("F32", "F16", "BF16")


def cached_gguf(checkpoint: Checkpoint, type: str) -> Path:
    """The model in a type such as Q4_K_M, written on first use. llama.cpp does the quantising."""
    if checkpoint.format == "GGUF":
        raise LLMError(f"{checkpoint.name} is a GGUF file already. Leave out --gguf.")
    if find_spec("gguf") is None:
        raise LLMError("Writing a GGUF file needs the gguf package. Run `pip install gguf`.")
    from llm_from_scratch.writers.to_gguf import whole_file, write_gguf

    file = cache_folder() / "gguf" / f"{cache_stem(checkpoint)}-{type}.gguf"
    if file.exists():
        return file
    if type in FLOATS:
        announce(file)
        return write_gguf(checkpoint.folder, file, type)
    llama_cpp_binding.file_type(type)  # to refuse before gigabytes are written
    source = cached_gguf(checkpoint, "F16")
    announce(file)
    with whole_file(file) as draft:
        isolated(
            llama_cpp_binding.quantise, source, draft, type
        )  # in this process, it would hide Ctrl-C
    return file


def cache_stem(checkpoint: Checkpoint) -> str:
    return f"{Path(checkpoint.name).resolve().name}-{_fingerprint(checkpoint.folder)}"


def _fingerprint(folder: Path) -> str:
    """A name that changes when any of the folder's files does."""
    files = {path.resolve(): path.stat() for path in folder.iterdir() if path.is_file()}
    facts = sorted((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in files.items())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def announce(file: Path) -> None:
    logging.getLogger("llm_from_scratch").info("Writing, once, %s", file)
