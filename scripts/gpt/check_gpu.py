"""Trains the 124M model on one NVIDIA GPU, and compares each step's loss with transformers'.

The environment must point the ROCm backend at the forwarding library, as `scripts/gpu/run` does.
"""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peer
import torch
import transformers
from program import ROOT, agree, evaluate, train

STEPS, BATCH, CONTEXT = 100, 8, 1024
# At the default rate, PyTorch can differ from itself by the whole bound.
RATE = 3e-5
# Ranks that share a GPU exchange through sockets, which is slow.
SHARED_STEPS = 25
SHARING = {
    "ANYACCEL_SHARE_DEVICES": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "ANYACCEL_NCCL_LIBRARY": f"{Path(torch.__file__).parents[1]}/nvidia/nccl/lib/libnccl.so.2",
}


def check(scratch: Path) -> None:
    folder, text, short = scratch / "model", scratch / "text", scratch / "short"
    shutil.copy(ROOT / "LICENSE-APACHE", text)
    short.write_bytes(text.read_bytes()[:1500])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    model.save_pretrained(folder)
    tiny = train("--device", "cuda", "--save", scratch / "tiny")
    assert tiny[0] > 5.4 and tiny[-1] < 2.3, tiny
    shutil.copy(scratch / "tiny/tokenizer.json", folder)

    def ours(device: str, steps: int, *more: object, ranks: int = 1) -> list[float]:
        sizes = ["--steps", steps, "--batch", BATCH, "--context", CONTEXT]
        sizes += ["--learning-rate", RATE]
        arguments = [text, "--model", folder, "--device", device, *sizes, *more]
        return train(*arguments, ranks=ranks, **SHARING)

    def saved_model() -> None:
        cuda.result()
        loss = peer.evaluate(peer.load(scratch / "saved"), list(short.read_bytes()))
        on_gpu = evaluate(scratch / "saved", short, ANYACCEL_DEVICE="cuda")
        agree("the saved model, eval", [on_gpu], [loss], 1e-3)

    with ThreadPoolExecutor(8) as pool:
        cuda = pool.submit(ours, "cuda", STEPS, "--save", scratch / "saved")
        hip = pool.submit(ours, "hip", STEPS)
        two = pool.submit(ours, "cuda:0", SHARED_STEPS, ranks=2)
        saved = pool.submit(saved_model)
        theirs = peer.train(
            model, list(text.read_bytes()), STEPS, BATCH, CONTEXT, rate=RATE
        )

        def matches_one_rank() -> None:
            agree("two ranks", two.result(), cuda.result()[:SHARED_STEPS], 0.01, True)

        checks = [
            pool.submit(lambda: agree("cuda", cuda.result(), theirs, 0.01, True)),
            pool.submit(lambda: agree("hip", hip.result(), theirs, 0.01, True)),
            pool.submit(matches_one_rank),
            saved,
        ]
    failures = [error for done in checks if (error := done.exception())]
    if failures:
        raise BaseExceptionGroup("some checks failed", failures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
