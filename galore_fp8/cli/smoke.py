"""`galore-fp8 smoke`: check every kernel on this device, at the sizes of the configured model."""

import argparse
import sys
from typing import TYPE_CHECKING

from galore_fp8.cli.config import load_config
from galore_fp8.cli.tables import format_seconds, format_table
from galore_fp8.training.config import Config

if TYPE_CHECKING:
    import torch

    from galore_fp8.models import Architecture
    from galore_fp8.smoke import Check, Verdict

# Stands in for the tokenizer's size, which only reading the data would tell.
USUAL_VOCABULARY = 32_000


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "galore-fp8 smoke", description="Check every kernel against plain fp32 arithmetic on this device."
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="as for train, such as model=llama_7b"
    )
    parser.add_argument("--config-dir", metavar="DIR", help="further choices for the groups, as for train")
    arguments = parser.parse_intermixed_args(argv)
    return _smoke(load_config(arguments.overrides, arguments.config_dir))


def _smoke(config: Config) -> int:
    # torch takes seconds to import, which --help and a misspelt key should not wait for.
    import torch

    from galore_fp8.smoke import checks, run_check
    from galore_fp8.smoke.helpers import compile_ahead, helpers_that_fit
    from galore_fp8.tools.bench.timing import compare
    from galore_fp8.training.device import choose_device, device_name, usable_precision

    device = choose_device()
    model, fp8 = _model_sizes(config), usable_precision(config.precision, device) == "fp8"
    print(f"{device_name(device)}, torch {torch.__version__}", flush=True)
    rows, faults = [["kernel", "sizes", "path", "error", "allowed", "time", "result"]], []
    with compile_ahead(model, fp8, device, helpers_that_fit(device)):
        for check in checks(fp8):
            verdict = run_check(check, model, fp8, device)
            rows.append(_row(check, verdict, device))
            if verdict.fault:
                faults.append(f"error: the {check.kernel} kernel {verdict.fault}")
    # Only now is the GPU free of the helpers. All the inputs would not fit at once, so they are made anew.
    for check, row in zip(checks(fp8), rows[1:], strict=True):
        if probe := run_check(check, model, fp8, device).probe:
            row[-2] = format_seconds(compare({"": probe.call}, device=device, rounds=3)[""])
    print(format_table(rows, text_columns=3))
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


def _row(check: "Check", verdict: "Verdict", device: "torch.device") -> list[str]:
    from galore_fp8.kernels.dispatch import describe_paths

    sizes = error = allowed = "-"
    if probe := verdict.probe:
        sizes = "×".join(map(str, probe.sizes))
        error, allowed = f"{verdict.error:.1e}", f"{probe.tolerance:.1e}"
    path = describe_paths(device)[check.family]
    return [check.kernel, sizes, path, error, allowed, "-", "FAULT" if verdict.fault else "ok"]


def _model_sizes(config: Config) -> "Architecture":
    from galore_fp8.training.build import model_config

    sized = config.model.pretrained is not None or config.model.vocab_size is not None
    return model_config(config, 1 if sized else USUAL_VOCABULARY)
