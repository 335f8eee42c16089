import mmap
import re
from pathlib import Path

import pytest
import torch

from llm_from_scratch.memory import HUGE_PAGE, prefer_huge_pages


def advised(address):
    """Whether the kernel lists the mapping that holds an address as wanting huge pages."""
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16)]
    return "hg" in flags.split()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_huge_pages_are_asked_for_between_the_ends_of_a_tensor():
    memory = mmap.mmap(-1, 8 * HUGE_PAGE, access=mmap.ACCESS_COPY)
    tensor = torch.frombuffer(memory, dtype=torch.float16)
    prefer_huge_pages(tensor)
    wanted = [advised(tensor.data_ptr() + page * HUGE_PAGE) for page in (0, 1, 2, 5, 7)]
    assert wanted == [False, False, True, True, False]
