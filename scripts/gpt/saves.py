"""Checks that runs resume, and that a save destroys nothing but the one before it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from program import GPT, SMALL, agree, job, losses_in, refused, run, train
from safetensors import safe_open
from safetensors.torch import load_file, save_file

WEIGHTS, MOMENTS = "model.safetensors", "optimizer.safetensors"


def note_of(folder: Path) -> str:
    with safe_open(folder / WEIGHTS, "pt") as weights:
        return str(weights.metadata()["anyaccel-gpt"])


def step_of(folder: Path) -> int:
    return int(json.loads(note_of(folder))["run"]["step"])


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def left_whole(folder: Path, cause: str, *arguments: object, **variables: str) -> None:
    before = contents(folder)
    refused(cause, "train", "--steps", 1, "--save", folder, *arguments, **variables)
    assert contents(folder) == before


def two_texts(scratch: Path) -> tuple[Path, Path]:
    (scratch / "book").write_text(" ".join(map(str, range(500))))
    (scratch / "other").write_text(" ".join(map(str, range(1, 501))))
    return scratch / "book", scratch / "other"


def resuming(gpt2: Path, scratch: Path) -> None:
    folder, settings = scratch / "run", [*SMALL, "--seed", 3]
    pieces = train("--steps", 10, *settings, "--save", folder, ranks=3)
    pieces += train("--steps", 10, "--model", folder, "--save", folder)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    torchrun += ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=23611"]
    rest = [GPT, "train", "--steps=10", "--log-every=1", "--model", str(folder)]
    pieces += losses_in(subprocess.check_output(torchrun + rest, text=True))
    agree("3, 1 and 2 ranks in turn", pieces, train("--steps", 30, *settings), 1e-3)


def kills(gpt2: Path, scratch: Path) -> None:
    folder, copy = scratch / "run", scratch / "copy"
    settings = ["--batch", "1", "--context", "8", "--save", str(folder)]
    run("train", "--steps", 1, *settings)
    command = [GPT, "train", "--model", str(folder), "--steps=1000000", *settings]
    # Stopping it shows the folder as a kill would leave it. It spends most of its time saving.
    seen: set[frozenset[str]] = set()
    deadline = time.monotonic() + 60
    with subprocess.Popen(
        [*command, "--save-every=1"], stdout=subprocess.DEVNULL
    ) as saver:
        try:
            while len(seen) < 4 and time.monotonic() < deadline:
                time.sleep(0.001)
                saver.send_signal(signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(saver.pid, os.WUNTRACED)[1])
                if (names := frozenset(os.listdir(folder))) not in seen:
                    seen.add(names)
                    shutil.copytree(folder, copy)
                    run("train", "--model", copy, "--steps", 1, "--save", copy)
                    shutil.rmtree(copy)
                saver.send_signal(signal.SIGCONT)
        finally:
            saver.kill()
    assert len(seen) >= 3, seen
    run("train", "--model", folder, "--steps", 1, *settings)

    # The moment between a save's two last renames, and the one before it.
    shutil.copytree(folder, copy)
    expected = train("--model", folder, "--steps", 3, *settings)
    following = train("--model", folder, "--steps", 3)
    shutil.copy(folder / "optimizer.safetensors", copy / "optimizer.safetensors.new")
    agree(
        "killed before its commit", train("--model", copy, "--steps", 3), expected, 1e-3
    )
    shutil.copy(folder / "model.safetensors", copy)
    resumed = train("--model", copy, "--steps", 3, "--save", copy)
    agree("killed after its commit", resumed, following, 1e-3)
    assert sorted(os.listdir(copy)) == sorted(os.listdir(folder))


def repeating(gpt2: Path, scratch: Path) -> None:
    book, _ = two_texts(scratch)
    base = scratch / "base"
    run("train", book, "--steps", 2, *SMALL, "--save", base)
    shutil.copytree(base, scratch / "copied")
    starts: dict[str, list[object]] = {
        "new": ["--seed", 4],
        "continued": ["--model", base],
        "copied": ["--model", base],
        "tuned": ["--model", base, "--new-optimizer"],
    }
    for name, start in starts.items():
        command = [book, *start, *SMALL, "--steps", 3, "--save", scratch / name]
        pieces = train(*command) + train(*command, ranks=2)
        agree(f"a {name} run", pieces, train(book, *start, *SMALL, "--steps", 6), 1e-3)

    # A job that is cut short and queued again ends where it would have.
    folder = scratch / "requeued"
    command = [book, *SMALL, "--steps", 60, "--save-every", 2, "--save", folder]
    with subprocess.Popen(
        [GPT, "train", *map(str, command)], stdout=subprocess.DEVNULL
    ) as first:
        while first.poll() is None and not (folder / WEIGHTS).exists():
            time.sleep(0.001)
        first.kill()
    reached, whole = step_of(folder), train(book, *SMALL, "--steps", 60)
    assert reached < 60
    agree("a requeued run", train(*command), whole[reached:], 1e-3)
    assert step_of(folder) == 60


def other_runs(gpt2: Path, scratch: Path) -> None:
    book, other = two_texts(scratch)
    folder, second = scratch / "run", scratch / "second"
    for each in [folder, second]:
        run("train", book, "--steps", 2, *SMALL, "--save", each)
    for change in [["--seed", 1], ["--learning-rate", 0.01], ["--model", second]]:
        left_whole(folder, "did not begin", book, *SMALL, *change)
    left_whole(folder, "a new run", book, "--model", folder, "--new-optimizer")
    for text in [[other], []]:
        left_whole(folder, "another text", *text, *SMALL)
        left_whole(folder, "--new-text", *text, "--model", folder)
        refused("--new-text", "train", *text, "--model", folder)
    shutil.copytree(folder, scratch / "earlier")
    run("train", other, "--model", folder, "--save", folder, "--steps=1", "--new-text")
    assert step_of(folder) == 3
    left_whole(folder, "--new-text", book, "--model", folder)
    left_whole(folder, "did not begin", book, "--model", scratch / "earlier")

    # Ranks on machines that share no disk: only one of them finds the save.
    def differs(variables: dict[str, str], cwd: Path) -> str:
        command = [GPT, "train", str(book), *map(str, SMALL), "--save", "second"]
        done = subprocess.run(
            command,
            env=os.environ | variables,
            cwd=cwd,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 1, done
        return done.stderr

    with ThreadPoolExecutor(2) as pool:
        assert "1 differ in" in "".join(pool.map(differs, job(2), [scratch, folder]))
    assert step_of(second) == 2


def other_models(gpt2: Path, scratch: Path) -> None:
    folder = scratch / "published"
    run("train", "--steps", 1, *SMALL, "--save", folder)
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS)
    (folder / MOMENTS).unlink()
    left_whole(folder, "another model's", *SMALL)
    left_whole(folder, "another model's", "--model", folder)
    index = f"{WEIGHTS}.index.json"
    for name in [index, MOMENTS, "pytorch_model.bin", "config.json", "vocab.json"]:
        (scratch / name).mkdir()
        (scratch / name / name).write_text("{}")
        left_whole(scratch / name, f"another model's {name}")

    # A killed first save leaves these, and a folder may also hold the job's log.
    (folder / WEIGHTS).rename(folder / f"{WEIGHTS}.partial")
    (folder / "log").write_text("queued")
    run("train", "--steps", 1, *SMALL, "--save", folder)
    assert step_of(folder) == 1 and (folder / "log").read_text() == "queued"


def two_at_once(gpt2: Path, scratch: Path) -> None:
    folder = scratch / "run"
    command = [GPT, "train", *map(str, SMALL), "--save", str(folder)]
    for has_save in [False, True]:
        with subprocess.Popen(
            [*command, "--steps=1000000"], stdout=subprocess.PIPE
        ) as first:
            try:
                assert first.stdout and first.stdout.readline()
                left_whole(folder, "another run is saving", *SMALL)
                if has_save:
                    left_whole(folder, "another run is saving", "--model", folder)
            finally:
                first.kill()
        run("train", *SMALL, "--steps", 1, "--save", folder)
    assert step_of(folder) == 2


def full_disk(gpt2: Path, scratch: Path) -> None:
    folder = scratch / "run"
    command = ["train", "--steps", 1, *SMALL, "--save", folder]
    folder.mkdir()
    (folder / "config.json.partial").symlink_to("/dev/full")
    refused("is in the way", *command)
    (folder / "config.json.partial").unlink()
    # This limit on a file's size, in KiB, stops a save within the moments.
    refused("cannot write", *command, ULIMIT="-f 700")
    run(*command)
    left_whole(folder, "cannot write", *SMALL, ULIMIT="-f 700")
    run(*command)
    assert step_of(folder) == 2


def same_origin(gpt2: Path, scratch: Path) -> None:
    """A later program must find the same one, or repeating a command would not resume."""
    model, folder = scratch / "model", scratch / "run"
    run("train", "--steps", 1, *SMALL, "--save", model)
    (model / MOMENTS).unlink()
    tensors = load_file(model / WEIGHTS)
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
    for nth, name in enumerate(sorted(tensors)):
        tensors[name].fill_(nth / 256)
    save_file(tensors, model / WEIGHTS)
    run("train", "--model", model, "--steps", 1, *SMALL, "--save", folder)
    origin = json.loads(note_of(folder))["run"]["origin"]
    assert origin == 17234355886533429896, origin


def version_1(gpt2: Path, scratch: Path) -> None:
    """It has no record of its text, nor of how its run began."""
    book, _ = two_texts(scratch)
    folder, old = scratch / "run", scratch / "old"
    run("train", book, "--steps", 2, *SMALL, "--save", old)
    following = train(book, "--model", old, "--steps", 3)
    settings = {"seed": 0, "batch": 5, "context": 16, "learning_rate": 0.001}
    note = json.dumps({"version": 1, "id": 7, "run": settings | {"step": 2}})
    for name in [WEIGHTS, MOMENTS]:
        save_file(load_file(old / name), old / name, {"anyaccel-gpt": note})
    left_whole(old, "did not begin", book, *SMALL)

    shutil.copytree(old, folder)
    resumed = train(book, "--model", folder, "--save", folder, "--steps", 3)
    agree("version 1", resumed, following, 1e-3)
    left_whole(folder, "--new-text", "--model", folder)
    kept = train(book, "--model", folder / "step-2", "--steps", 3)
    agree("version 1, kept whatever FILE is", kept, following, 1e-3)

    run("train", "--model", old, "--save", old, "--steps", 1)
    kept = train(book, "--model", old / "step-2", "--steps", 3)
    agree("version 1, kept when FILE is left out", kept, following, 1e-3)


CHECKS = [
    resuming,
    kills,
    repeating,
    other_runs,
    other_models,
    two_at_once,
    full_disk,
    same_origin,
    version_1,
]
