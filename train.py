"""`python train.py KEY=VALUE...` is `galore-fp8 train KEY=VALUE...`, as a script for launchers."""

import sys

from galore_fp8.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
