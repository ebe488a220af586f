"""Train or export one network: python -m training.stages {detector,embedder} ASSETS OUTPUT STAGE SECONDS."""

import argparse
import logging
from pathlib import Path

import torch

from training.detector import train_detector
from training.embedder import train_embedder
from training.loop import TrainingOptions
from training.networks import PATCH_HEIGHT, PATCH_WIDTH, Detector, Embedder

TRAINERS = {"detector": train_detector, "embedder": train_embedder}


def export_network(name: str, options: TrainingOptions) -> None:
    network = Detector() if name == "detector" else Embedder()
    network.load_state_dict(torch.load(options.get_checkpoint_path(name), "cpu")["weights"])
    output_names = ["parts", "groups"] if name == "detector" else ["embeddings", "kinds"]
    axes = {2: "height", 3: "width"} if name == "detector" else {0: "batch"}
    torch.onnx.export(
        network.eval(),
        (torch.zeros(1, 1, PATCH_HEIGHT, PATCH_WIDTH),),
        options.output_directory / f"{name}.onnx",
        input_names=["input"],
        output_names=output_names,
        dynamic_axes={"input": axes}
        | {output: {axis: f"{output}_{label}" for axis, label in axes.items()} for output in output_names},
        dynamo=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TRAINERS)
    for argument, argument_type in (
        ("asset_directory", Path),
        ("output_directory", Path),
        ("stage", int),
        ("seconds", float),
    ):
        parser.add_argument(argument, type=argument_type)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worker-count", type=int, default=TrainingOptions.worker_count)
    arguments = vars(parser.parse_args())
    name, options = arguments.pop("name"), TrainingOptions(**arguments)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    TRAINERS[name](options)
    export_network(name, options)


if __name__ == "__main__":
    main()
