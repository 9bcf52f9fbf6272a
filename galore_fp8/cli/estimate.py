"""`galore-fp8 estimate`."""

import argparse

from galore_fp8.cli.config import load_config

DESCRIPTION = "Print the peak GPU memory of a run by part. It needs no GPU, and reads no data."


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="galore-fp8 estimate", description=DESCRIPTION)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
    parser.add_argument("--config-dir", metavar="DIR", help="further choices for the groups, as for train")
    arguments = parser.parse_intermixed_args(argv)
    config = load_config(arguments.overrides, arguments.config_dir)

    from galore_fp8.tools.estimate import Sizes, estimate, model_without_data
    from galore_fp8.training.device import GIB  # Only now, since torch takes seconds to load.

    model = model_without_data(config)
    parts = estimate(config, model)
    total = sum(parts.values())
    tokens = f"{config.train.micro_batch_size} × {config.train.seq_len}"
    print(f"{Sizes(config, model).parameters:,} parameters, {tokens} tokens at a time, on one GPU\n")
    for part, size in (parts | {"peak reserved": total}).items():
        print(f"{part:30}{size / GIB:8.2f} GiB")
    print("\nThe CUDA context comes on top of what torch reserves.")
    if config.parallel.strategy == "fsdp":
        print("Several GPUs would divide the weights, gradients and moments among them.")
        print("FSDP's buffers for the layers in flight are not counted.")
    if (limit := config.train.memory_limit_gib) is not None and total > limit * GIB:
        print(f"This is above train.memory_limit_gib={limit:g}.")
    return 0
