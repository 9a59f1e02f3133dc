"""Checks that each of core's folders names only itself and those before it.

It follows `crate::` and `super::` paths, in imports and inline, and names that `lib.rs` re-exports.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ORDER = [
    "error",
    "process",
    "config",
    "driver",
    "job",
    "device",
    "order",
    "trace",
    "wait",
    "stream",
    "memory",
    "kernel",
    "transfer",
    "matmul",
    "manager",
    "collective",
    "graph",
    "dlpack",
]

# Each shows all that a device or a stream owns, whichever folder that is from.
OWNERS = ["device/open.rs", "stream/queue.rs"]

TOKEN = re.compile(
    r"""
      (?P<skipped> //[^\n]* | /\*.*?\*/
        | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])' )
    | \w+ | :: | \S
    """,
    re.VERBOSE | re.DOTALL,
)


class Source:
    """A file's tokens, without comments and literals."""

    def __init__(self, path: Path) -> None:
        self.text = path.read_text(encoding="utf-8")
        self.matches = [m for m in TOKEN.finditer(self.text) if not m["skipped"]]
        self.tokens = [match[0] for match in self.matches] + ["", ""]

    def line(self, at: int) -> int:
        return self.text.count("\n", 0, self.matches[at].start()) + 1

    def tree(self, at: int) -> tuple[list[list[str]], int]:
        """The paths of the use tree at a token, each with its `as` name last, and its end."""
        if self.tokens[at] == "{":
            paths: list[list[str]] = []
            while self.tokens[at] != "}" and self.tokens[at + 1] != "}":
                inner, at = self.tree(at + 1)
                paths += inner
            return paths, at + (1 if self.tokens[at] == "}" else 2)
        first = self.tokens[at]
        if self.tokens[at + 1] == "::":
            rest, end = self.tree(at + 2)
            return [[first, *path] for path in rest], end
        if self.tokens[at + 1] == "as":
            return [[first, self.tokens[at + 2]]], at + 3
        return [[first]], at + 1

    def from_root(self, depth: int) -> Iterator[tuple[int, list[str]]]:
        """Each path that reaches the crate's root, for a file `depth` modules below it."""
        braces: list[bool] = []
        for at, token in enumerate(self.tokens):
            if token == "{":
                braces.append(self.tokens[at - 2] == "mod")
            elif token == "}":
                braces.pop()
            elif (
                token in ("crate", "super")
                and self.tokens[at + 1] in ("::", "as")
                and self.tokens[at - 1] != "::"
            ):
                up = 1 if token == "crate" else depth + sum(braces)
                for path in self.tree(at)[0]:
                    if path[:up] == [token] * up:
                        yield self.line(at), path[up:]


def folder_of(root: Path, file: Path) -> str:
    return file.relative_to(root).parts[0].removesuffix(".rs")


def owners(root: Path, sources: dict[Path, Source]) -> dict[str, str]:
    """For each name at the crate's root, the folder or the other crate that it comes from."""
    names = {folder: folder for folder in ORDER}
    library = Source(root / "lib.rs")
    for at, token in enumerate(library.tokens):
        if token == "use":
            for path in library.tree(at + 1)[0]:
                names[path[-1]] = next(p for p in path if p not in ("crate", "self"))
    for file, source in sources.items():
        for name in re.findall(r"#\[macro_export]\s*macro_rules! (\w+)", source.text):
            names[name] = folder_of(root, file)
    return names


def violations(root: Path) -> Iterator[str]:
    files = sorted(set(root.rglob("*.rs")) - {root / "lib.rs"})
    sources = {file: Source(file) for file in files}
    names = owners(root, sources)
    for file, source in sources.items():
        folder = folder_of(root, file)
        if folder not in ORDER:
            yield f"{file}: give `{folder}` a place in ORDER, in {sys.argv[0]}"
            continue
        if file.relative_to(root).as_posix() in OWNERS:
            continue
        depth = len(file.relative_to(root).parts) - (file.name == "mod.rs")
        for line, path in source.from_root(depth):
            name = path[0]
            owner = names.get(name)
            if owner is None or name == "*":
                yield f"{file}:{line}: cannot tell which folder `{name}` comes from"
            elif owner in ORDER[ORDER.index(folder) + 1 :]:
                yield f"{file}:{line}: `{folder}` names `{name}`, from the later `{owner}`"


if __name__ == "__main__":
    found = list(violations(Path("crates/core/src")))
    print("\n".join(found) or "core's folders import in order")
    sys.exit(bool(found))
