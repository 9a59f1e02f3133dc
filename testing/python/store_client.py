"""Uses PyTorch's own store client against the host on the given loopback port."""

import sys
import threading
from datetime import timedelta

import torch.distributed as dist


def connect() -> dist.TCPStore:
    return dist.TCPStore(
        "127.0.0.1", int(sys.argv[1]), is_master=False, timeout=timedelta(seconds=30)
    )


def main() -> None:
    store, other = connect(), connect()
    assert store.get("from-rust") == b"hello"
    assert [store.add("count", 5), other.add("count", -2), store.get("count")] == [
        5,
        3,
        b"3",
    ]
    assert store.compare_set("owner", "", "first") == b"first"
    assert other.compare_set("owner", "nobody", "second") == b"first"
    assert other.compare_set("owner", "first", "second") == b"second"
    assert store.check(["owner", "count"])
    assert not store.check(["owner", "late"])

    try:
        store.wait(["late"], timedelta(milliseconds=100))
    except dist.DistStoreError:
        pass
    else:
        raise AssertionError("a wait for a missing key ended")
    threading.Timer(0.1, other.set, ["late", "here"]).start()
    store.wait(["owner", "late"])

    store.set("from-python", "hello back")
    assert store.get("late") == b"here"


if __name__ == "__main__":
    main()
