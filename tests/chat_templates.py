"""Published chat templates, as their models' makers wrote them, from Hugging Face's TRL package."""

from importlib.metadata import distribution


def published(name):
    """TRL is not imported, since that may patch transformers, which is the oracle."""
    file = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return file.read_text(encoding="utf-8")
