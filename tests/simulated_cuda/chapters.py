"""Running the book's cells as a reader with a GPU would, in a process that is kept for that."""

import ast
import json
import os
import traceback
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import matplotlib.pyplot as plt
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from llm_from_scratch import LLM
from llm_from_scratch.book import timing
from llm_from_scratch.families import FAMILIES
from llm_from_scratch.lab import figures
from tests.simulated_cuda import simulated_cuda

FULL_SIZE = 'cached_standin("llama-3.2-1b")'


class WithoutSpeed(ast.NodeTransformer):
    """A simulated card is no faster than the CPU."""

    def visit_Assert(self, node):
        """What a cell asserts of measured times is left out."""
        return ast.Pass() if ".seconds" in ast.unparse(node.test) else node

    def visit_IfExp(self, node):
        """Where a cell has one list of sizes for a CPU and one for a GPU, it takes the first."""
        if ast.unparse(node.test) == "device == 'cpu'" and isinstance(node.body, ast.List):
            return node.body
        return self.generic_visit(node)


@cache
def _shell():
    plt.switch_backend("agg")
    shell = InteractiveShell.instance()
    shell.ast_transformers.append(WithoutSpeed())
    shell.displayhook.write_output_prompt = lambda: None
    shell.displayhook.write_format_data = lambda data, _: print(data["text/plain"], end="")
    return shell


def _shortcuts(machine, full_size):
    """Work whose results nobody reads is launched and checked, but not computed."""
    unread, compare = patch.object(machine, "compute", False), timing.compare

    def compare_two_sizes(functions, make_arguments, sizes, **options):
        return compare(functions, make_arguments, sizes[:2], **options)

    def launch_once(function, **options):
        with unread:
            function()
        return 1.0

    yield patch("triton.testing.do_bench", launch_once)
    yield patch.object(timing, "compare", compare_two_sizes)
    yield patch.object(LLM, "warm_up", unread(LLM.warm_up) if full_size else lambda llm: None)
    # Matplotlib has read a figure's tensors by the time that it would spend seconds on its pixels.
    yield patch.object(figures, "_render", lambda figure: plt.close(figure) or b"")


def run(path, card="H100", full_size=False):
    """What went wrong in a notebook: an error, or cells that print other text than they did.

    Without `full_size`, `warm_up` and the cell that loads a billion parameters are left out.
    """
    shell, problems = _shell(), []
    shell.reset(new_session=False)
    os.chdir(path.parent)
    with simulated_cuda(card, compute=True) as machine, ExitStack() as stack:
        stack.enter_context(patch.dict(FAMILIES))  # what a chapter registers ends with it
        for shortcut in _shortcuts(machine, full_size):
            stack.enter_context(shortcut)
        for number, cell in enumerate(json.loads(path.read_text(encoding="utf-8"))["cells"]):
            source = "".join(cell["source"])
            if cell["cell_type"] != "code" or (FULL_SIZE in source and not full_size):
                continue
            with capture_output() as printed:
                result = shell.run_cell(source, store_history=True)
            if error := result.error_before_exec or result.error_in_exec:
                trace = "".join(traceback.format_exception(error))
                return [*problems, f"Cell {number} failed:\n{trace}"]
            saved = "".join(map(_text, cell["outputs"]))
            compared = "nbval-ignore-output" not in cell["metadata"].get("tags", [])
            if compared and printed.stdout != saved:
                problems.append(f"Cell {number} printed\n{printed.stdout}\nin place of\n{saved}")
    return problems


def _text(output):
    if output["output_type"] == "execute_result":
        return "".join(output["data"]["text/plain"])
    return "".join(output["text"]) if output.get("name") == "stdout" else ""
