"""`python -m galore_fp8` is the `galore-fp8` command."""

import sys

from galore_fp8.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
