"""A MkDocs hook that fills the reference pages with every public name."""

import importlib
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path

PLACEHOLDER = re.compile(r"^\{\{ ([\w.]+)( by file)? \}\}$", re.MULTILINE)


def iter_public_members(package):
    """Each public class and function, as (name, object)."""
    module = importlib.import_module(package)
    prefixes = ("nnmod", "optim") if hasattr(module, "__path__") else package
    for name in getattr(module, "__all__", None) or sorted(vars(module)):
        value = getattr(module, name)
        is_own = getattr(value, "__module__", "").startswith(prefixes)
        if not name.startswith("_") and is_own and callable(value):
            yield name, value


def format_entry(name, value):
    options = f"heading: {name}\n      toc_label: {name}\n      heading_level: 3"
    return f"::: {value.__module__}.{value.__qualname__}\n    options:\n      {options}\n"


def expand_placeholder(match):
    """`{{ package }}` lists its names; `{{ package by file }}` gives each file a section."""
    package, by_file = match.groups()
    members = iter_public_members(package)
    if not by_file:
        excluded = ("nnmod.layers", "nnmod.criterions") if package == "nnmod" else ()
        return "\n".join(
            format_entry(name, value)
            for name, value in members
            if not value.__module__.startswith(excluded)
        )
    entries_by_module = defaultdict(list)
    for name, value in members:
        entries_by_module[value.__module__].append(format_entry(name, value))
    return "\n".join(
        f"## {module_name.rpartition('.')[2].replace('_', ' ').capitalize()}\n\n"
        f"{inspect.getdoc(sys.modules[module_name])}\n\n" + "\n".join(entries)
        for module_name, entries in sorted(entries_by_module.items())
    )


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "index.md":
        readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
        # The site contains only docs/, so links to other files become plain text.
        readme = re.sub(r"\[([^]]+)\]\((?!docs/|#|https?:)[^)]+\)", r"\1", readme)
        return readme.replace("](docs/", "](")
    return PLACEHOLDER.sub(expand_placeholder, markdown)
