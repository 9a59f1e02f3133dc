"""What cargo-semver-checks cannot see in rustdoc's JSON: features, and names from another crate.

Usage: release_surface.py RELEASE_TREE RELEASE_JSON_FOLDER
Fails if a feature is gone, and prints Rust that imports every name of the release's facade.
"""

import json
import subprocess
import sys
from pathlib import Path


def features(tree: Path) -> set[str]:
    """Each feature of each published crate, and each other feature that it turns on."""
    found = set()
    for workspace in (tree, tree / "crates/candle"):
        command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
        metadata = json.loads(subprocess.check_output(command, cwd=workspace))
        for package in metadata["packages"]:
            if package["publish"] == []:
                continue
            crate, own = package["name"], package["features"]
            found.add(f"the crate {crate}")
            for name, implied in own.items():
                found.add(f"{crate}/{name}")
                found |= {
                    f"{other} in {crate}/{name}" for other in implied if other in own
                }
    return found


def root_names(folder: Path, crate: str) -> set[str]:
    documented = json.loads((folder / f"{crate}.json").read_text(encoding="utf-8"))
    index, names = documented["index"], set()
    for child in index[str(documented["root"])]["inner"]["module"]["items"]:
        item = index[str(child)]
        if item["visibility"] != "public" or "doc(hidden)" in str(item["attrs"]):
            continue
        use = item["inner"].get("use")
        if use and use["is_glob"]:
            names |= root_names(folder, use["source"])
        else:
            names.add((use or item)["name"])
    return names


if __name__ == "__main__":
    release, folder = map(Path, sys.argv[1:])
    if lost := features(release) - features(Path.cwd()):
        sys.exit(f"gone since the release: {', '.join(sorted(lost))}")
    names = ", ".join(sorted(root_names(folder, "anyaccel")))
    print(f"#[allow(unused_imports)]\nuse anyaccel::{{{names}}};")
