"""Runs `./train` from Ray Train's workers, once for each number of GPUs that a worker is granted.

Start it through the script `with-ray`. Each job's ranks write to the file `ray-GPUS`.
"""

import json
import subprocess
import sys
from pathlib import Path

import ray
from ray.air._internal import device_manager
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device, get_devices


def check_porting_table() -> None:
    """Runs both sides of Ray's rows in docs/porting.md, but for those that need a real GPU."""

    def name(manager: object) -> str:
        return type(manager).__name__.removesuffix("TorchDeviceManager").lower()

    ours = dict(
        map(json.loads, subprocess.check_output(["porting", "ray"]).splitlines())
    )
    manager = device_manager.get_torch_device_manager_by_context()
    by_type = device_manager.get_torch_device_manager_by_device_type("cuda")
    theirs = {
        "get_torch_device_manager_by_context()": name(manager),
        'get_torch_device_manager_by_device_type("cuda")': name(by_type),
        "get_devices()": [
            [each.index or 0 for each in get_devices()],
            get_device().index or 0,
        ],
        "supports_stream()": manager.supports_stream() or name(manager) == "cpu",
    }
    assert ours == theirs, (ours, theirs)


def train(gpus: int, folder: Path) -> None:
    def worker() -> None:
        check_porting_table()
        with (folder / f"ray-{gpus}").open("a") as log:
            subprocess.run(["./train"], check=True, cwd=folder, stdout=log, stderr=log)

    TorchTrainer(
        worker,
        scaling_config=ScalingConfig(
            num_workers=2,
            use_gpu=gpus > 0,
            resources_per_worker={"GPU": gpus, "CPU": 1},
        ),
        # This PyTorch has no NCCL. The ranks use only its store.
        torch_config=TorchConfig(backend="gloo"),
        run_config=RunConfig(storage_path=str(Path.home() / "results")),
    ).fit()


if __name__ == "__main__":
    subprocess.run([Path(__file__).with_name("isolated")], check=True)
    if not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("start this through the script `with-ray`")
    ray.init(
        address="local",
        num_cpus=4,
        num_gpus=4,
        include_dashboard=False,
        object_store_memory=100 << 20,
    )
    for gpus in sys.argv[1:]:
        train(int(gpus), Path.cwd())
    ray.shutdown()
