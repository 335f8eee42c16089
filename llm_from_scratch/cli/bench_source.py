"""The model that `bench`'s flags name: a checkpoint or a stand-in, perhaps converted to GGUF."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_from_scratch.checkpoint import Checkpoint


def open_source(args: argparse.Namespace, options: dict[str, Any]) -> tuple["Checkpoint", str]:
    """The model before any --gguf, and its name in the report. It takes `options`' revision."""
    from llm_from_scratch.bench.gguf_cache import cached_mixture, is_mixture
    from llm_from_scratch.checkpoint import open_checkpoint
    from llm_from_scratch.writers.standin import cached_standin

    if args.gguf and is_mixture(args.stand_in):  # it is written as GGUF in the first place
        model = cached_mixture(args.stand_in, args.gguf)
    else:
        model = args.model if args.stand_in is None else cached_standin(args.stand_in)
    source = open_checkpoint(model, options.pop("revision", None))  # the rest use its folder
    return source, (args.stand_in or source.name) + (f" as {args.gguf}" if args.gguf else "")


def converted(source: "Checkpoint", args: argparse.Namespace) -> "Checkpoint":
    from llm_from_scratch.bench.gguf_cache import cached_gguf, is_mixture
    from llm_from_scratch.checkpoint import open_checkpoint

    if not args.gguf or is_mixture(args.stand_in):
        return source
    return open_checkpoint(cached_gguf(source, args.gguf))
