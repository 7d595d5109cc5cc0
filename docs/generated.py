"""A hook of MkDocs: the commands' help and the public docstrings, added to their pages."""

import importlib
import re
from typing import Any

from trace_launch import flags


def _commands() -> str:
    return "\n".join(
        f"## {name or 'trace-jax'}\n\n```text\n{flags.help_text(name)}\n```\n"
        for name in (None, *flags.COMMANDS)
    )


def _with_docstrings(section: str) -> str:
    """A section that is headed by a package's name gets all its public names."""
    if not (heading := re.match(r"## `(\w+)`", section)):
        return section
    names = importlib.import_module(heading[1]).__all__
    return section + "".join(f"\n::: {heading[1]}.{name}\n" for name in names) + "\n"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "commands.md":
        return f"{markdown}\n{_commands()}"
    if page.file.src_uri == "api.md":
        return "".join(map(_with_docstrings, re.split(r"(?m)^(?=## )", markdown)))
    return markdown
