"""Runs `./train` from Ray Train's workers, once for each number of GPUs that a worker is granted.

Start it through the script `with-ray`. Each job's ranks write to the file `ray-GPUS`.
"""

import subprocess
import sys
from pathlib import Path

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer


def train(gpus: int, folder: Path) -> None:
    def worker() -> None:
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
