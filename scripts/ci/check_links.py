"""Checks that the manual's links lead to files and headings that exist, and that no page is unlisted."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def prose(page: Path) -> str:
    return re.sub(
        r"^```.*?^```",
        "",
        page.read_text(encoding="utf-8"),
        flags=re.MULTILINE | re.DOTALL,
    )


def anchors(page: Path) -> list[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in headings
    ]


def problems() -> list[str]:
    found = []
    manual = sorted(ROOT.glob("docs/*.md"))
    for page in [*ROOT.glob("*.md"), *manual]:
        for link in re.findall(
            r"\]\(((?!https?:)[^)\s]+)\)", re.sub(r"`.*?`", "", prose(page))
        ):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                found.append(f"{page.name}: the link to {link} leads nowhere")
    for index in ("README.md", "src/lib.rs"):
        text = (ROOT / index).read_text(encoding="utf-8")
        missing = [page.name for page in manual if f"docs/{page.name}" not in text]
        found += [f"{index} does not list docs/{name}" for name in missing]
    return found


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
