"""Follows the README's first screen and the tutorial in an empty folder, and checks what they print.

Usage: follow_tutorial.py FOLDER git|path SOURCE
The `anyaccel` command must be on PATH already, as installing it again would take minutes.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page: str) -> list[tuple[str, str]]:
    """The language and the text of each block of code."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)[^\n]*\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def shell(command: str, folder: Path) -> str:
    return subprocess.check_output(
        ["bash", "-ec", command], cwd=folder, text=True, timeout=1200
    )


def expect(command: str, expected: str, folder: Path) -> None:
    printed = shell(command, folder)
    if printed != expected:
        sys.exit(f"`{command}` printed {printed!r}, and the manual says {expected!r}")


def reuse_builds(project: Path) -> None:
    """Takes the workspace's versions, and has `target` lead to its builds."""
    shutil.copy(ROOT / "Cargo.lock", project)
    if "CARGO_TARGET_DIR" in os.environ:
        (project / "target").symlink_to(os.environ["CARGO_TARGET_DIR"])


def follow_readme(folder: Path, kind: str, source: str) -> None:
    (_, dependencies), (_, program), *_ = blocks("README.md")
    shell("cargo new -q first-screen", folder)
    project = folder / "first-screen"
    reuse_builds(project)
    dependencies = re.sub(r'git = "<.*?>"', f'{kind} = "{source}"', dependencies)
    manifest = project / "Cargo.toml"
    manifest.write_text(manifest.read_text().replace("[dependencies]\n", dependencies))
    (project / "src/main.rs").write_text(program)
    expect("cargo run -q", "working on cpu:0\n", project)


def follow_tutorial(folder: Path, kind: str, source: str) -> None:
    project = folder / "first-steps"
    for language, text in blocks("docs/tutorial.md"):
        if language == "sh":
            shell(
                text.replace(
                    '--git "$REPOSITORY"', f"-q --{kind} {shlex.quote(source)}"
                ),
                folder,
            )
            reuse_builds(project)
        elif language == "console":
            for step in text.split("$ ")[1:]:
                command, expected = step.split("\n", 1)
                if not command.startswith("cargo install"):
                    expect(command, expected, project)
        else:
            (
                project / {"rust": "src/main.rs", "cpp": "src/add.cu"}[language]
            ).write_text(text)


if __name__ == "__main__":
    folder, kind, source = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    folder.mkdir()
    # The output in the manual is that of a machine without a GPU.
    for library in ("CUDA", "NVML", "HIP", "SYNAPSE", "HLML"):
        os.environ[f"ANYACCEL_{library}_LIBRARY"] = "off"
    follow_readme(folder, kind, source)
    follow_tutorial(folder, kind, source)
