"""Writes docs/reference/api.md from the docstrings: `python -m docs.make_api`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpunorm as gn
from gpunorm.base.docstrings import DATA, IMPORT, USUAL
from gpunorm.comparison.table import Details
from gpunorm.embeddings.fit import PCAFit, StoredFit
from gpunorm.stats.fit import Fit

PAGE = Path(__file__).parent / "reference" / "api.md"
INTRODUCTION = """# API reference

Matrices are cells x genes, in any [accepted form](input.md). The options
of each `method=` are under [Normalization methods](methods.md). `python -m docs.make_api` writes
this page from the docstrings."""
#: Lines with which many examples start. The page gives them once.
SET_UP = (IMPORT, *DATA.values())
#: Rows that many entries have word for word. The page gives each once.
COMMON = {
    name: USUAL[name]
    for name in ("X", "adata", "device", "layer", "use_raw", "copy", "table", "figure")
}


def groups() -> dict[str, dict[str, Any]]:
    """Under each heading, the public names and what they stand for."""

    def members(module: Any, prefix: str) -> dict[str, Any]:
        return {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}

    top = members(gn, "gn")
    classes = {name: each for name, each in top.items() if inspect.isclass(each)}
    errors = {name: each for name, each in classes.items() if issubclass(each, Exception)}
    results = {name: each for name, each in classes.items() if name not in errors}
    pp = members(gn.pp, "gn.pp")
    dropins = {name: each for name, each in pp.items() if ".dropins." in each.__module__}
    return {
        "Functions": {name: each for name, each in top.items() if inspect.isfunction(each)},
        "On AnnData": {name: each for name, each in pp.items() if name not in dropins},
        "Drop-ins for scanpy": dropins,
        "Plots": members(gn.pl, "gn.pl"),
        "Results": results | {"fit": StoredFit, "table.details": Details},
        "Settings and errors": {"gn.settings": type(gn.settings), **errors},
    }


def entries() -> dict[str, Any]:
    """Return all that the page describes, by name: the public names and their classes' methods."""
    members = (member for group in groups().values() for member in group.items())
    return dict(entry for member in members for entry in with_methods(*member))


def with_methods(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    yield name, thing
    if inspect.isclass(thing):
        for attribute, member in vars(thing).items():
            is_public = not attribute.startswith("_") and not hasattr(Fit, attribute)
            if inspect.isfunction(member) and is_public:
                yield f"{name}.{attribute}", member


def sections(thing: Any) -> dict[str, str]:
    """Of a docstring in NumPy's style. The opening has the heading ""."""
    parts = re.split(r"^(\w+)\n-{3,}\n", inspect.cleandoc(thing.__doc__ or ""), flags=re.MULTILINE)
    return dict(zip(["", *parts[1::2]], map(str.strip, parts[::2]), strict=True))


def described(thing: Any) -> list[tuple[list[str], str]]:
    """Parameters or attributes, with their meanings. A dataclass has them in `#:` comments."""
    if dataclasses.is_dataclass(thing):
        source = inspect.getsource(PCAFit) * issubclass(thing, PCAFit) + inspect.getsource(thing)
        found = re.findall(r"((?:^    #:.*\n)+)    (\w+): (?!ClassVar)", source, re.MULTILINE)
        rows = [(name, comment.replace("#:", "")) for comment, name in found]
    else:
        text = sections(thing).get("Parameters") or sections(thing).get("Attributes", "")
        rows = re.findall(r"^(\S.*)((?:\n +.*)+)", text, re.MULTILINE)
    return [(names.split(", "), " ".join(meaning.split())) for names, meaning in rows]


def call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(bare)).replace("'", '"').replace("=Ellipsis", "=...")
    return name + text.replace("mappingproxy({})", "{}")


def table(heading: str, rows: list[tuple[list[str], str]]) -> str:
    lines = [f"| {heading} | Meaning |", "| --- | --- |"]
    for names, meaning in rows:
        cells = ", ".join(f"`{each}`" for each in names), meaning.replace("|", r"\|")
        lines.append("| {} | {} |".format(*cells))
    return "\n".join(lines)


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isfunction(thing):
        yield f"`{call(name, thing)}`"
    text = sections(thing)
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    yield text[""] + (f" A `{thing.__base__.__name__}`." if is_error else "")
    if rows := [
        row for row in described(thing) if (", ".join(row[0]), row[1]) not in COMMON.items()
    ]:
        yield table("Parameter" if inspect.isfunction(thing) else "Attribute", rows)
    if "Returns" in text:
        yield f"**Returns:** {text['Returns']}"
    if "Examples" in text:
        example = "\n".join(line for line in text["Examples"].split("\n") if line not in SET_UP)
        yield f"```pycon\n{example}\n```"


def page() -> str:
    contents, blocks = ["| Group | Names |", "| --- | --- |"], []
    for heading, members in groups().items():
        links = (f"[`{name}`](#{name.replace('.', '').lower()})" for name in members)
        contents.append(f"| {heading} | {', '.join(links)} |")
        blocks.append(f"## {heading}")
        for member in members.items():
            for name, thing in with_methods(*member):
                blocks += entry(name, thing)
    common = table("Common parameter", [([name], meaning) for name, meaning in COMMON.items()])
    set_up = "\n".join(["The examples start from:\n\n```pycon", *SET_UP, "```"])
    return "\n\n".join([INTRODUCTION, "\n".join(contents), common, set_up, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
