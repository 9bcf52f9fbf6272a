"""`galore-fp8 export`."""

import argparse
from pathlib import Path

DESCRIPTION = "Write a run's newest checkpoint and its tokenizer as a folder that transformers loads."


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="galore-fp8 export", description=DESCRIPTION)
    parser.add_argument(
        "run_dir", type=Path, metavar="RUN_DIR", help="a run, or one of its checkpoints/step_*"
    )
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--fp8", action="store_true", help="store the layers' matrices in 128×128 FP8 blocks")
    arguments = parser.parse_args(argv)

    from galore_fp8.tools.export import export  # Only now, since torch takes seconds to load.

    step = export(arguments.run_dir.expanduser(), arguments.out_dir.expanduser(), fp8=arguments.fp8)
    print(f"wrote the weights of step {step} to {arguments.out_dir}")
    return 0
