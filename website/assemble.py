"""Gathers the pages of the site in build/site-source, laid out as the repository is.

So a link that works in a repository browser works on the site, and the README is its home page.
"""

import re
import shutil
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = (ROOT / "zensical.toml").read_text("utf-8")
SOURCE = ROOT / tomllib.loads(SETTINGS)["project"]["docs_dir"]

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
_LISTING = re.compile(r"^\[[^]\n]+\]\(([^)\s]+\.py)\)$", re.MULTILINE)
_PUBLIC_NAME = re.compile(r"^\| `(keras_rnn[\w.]+)` \|", re.MULTILINE)


def copy(file: Path) -> None:
    target = SOURCE / file.relative_to(ROOT)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, target)


def copy_page(page: Path) -> None:
    """With the pictures, notebooks and source files that it links to."""
    name = page.relative_to(ROOT).as_posix()
    if f'"{name}"' not in SETTINGS:
        sys.exit(f"{name} is not in the navigation. Add it to zensical.toml.")
    copy(page)
    for link in _RELATIVE_LINK.findall(_CODE.sub("", page.read_text("utf-8"))):
        file = (page.parent / link).resolve()
        if not (file.is_file() and file.is_relative_to(ROOT)):
            sys.exit(f"{name} links to {link}, which is not a file of the repository.")
        copy(file)


def show_listings(page: Path) -> None:
    """Puts a Python file's code under a line that is nothing but a link to it."""

    def listing(link: re.Match[str]) -> str:
        return f"{link[0]}\n\n```python\n{(page.parent / link[1]).read_text('utf-8')}```"

    page.write_text(_LISTING.sub(listing, page.read_text("utf-8")), "utf-8")


def entry(name: str) -> str:
    is_exported = name.rpartition(".")[0] in ("keras_rnn", "keras_rnn.weights")
    without_constructor = "    options: {merge_init_into_class: false}\n"
    return f"\n::: {name}\n{'' if is_exported else without_constructor}"


def expand_reference(index: Path) -> None:
    """Makes a page of docstrings for each section of the index, and links its names to them."""
    text = index.read_text("utf-8")
    index.with_suffix("").mkdir()
    for section in text.split("\n## ")[1:]:
        title, _, body = section.partition("\n")
        introduction = _RELATIVE_LINK.sub(r"](../\1", body.partition("\n|")[0])
        entries = "".join(map(entry, _PUBLIC_NAME.findall(body)))
        page = index.with_suffix("") / f"{title.lower()}.md"
        page.write_text(f"# {title}\n{introduction}{entries}", "utf-8")
    index.write_text(_PUBLIC_NAME.sub(r"| [`\1`][\1] |", text), "utf-8")


if __name__ == "__main__":
    shutil.rmtree(SOURCE, ignore_errors=True)
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        copy_page(page)
        show_listings(SOURCE / page.relative_to(ROOT))
    expand_reference(SOURCE / "docs/api.md")
