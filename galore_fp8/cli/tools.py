"""`galore-fp8 smoke`, `estimate`, `eval`, `export` and `generate`: the commands about one config or model.

Each imports its tool only once its arguments are checked, since torch takes seconds to load.
"""

import argparse
import functools
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from galore_fp8.cli.config import load_config, plain_errors, quote_text
from galore_fp8.cli.tables import NOISE, NOISE_NOTE, format_seconds, format_table
from galore_fp8.errors import first_line
from galore_fp8.training.config import Config, nest
from galore_fp8.training.folder import RECORD, read_run

if TYPE_CHECKING:
    from galore_fp8.models import Architecture
    from galore_fp8.training.parallel import World

# For smoke it stands in for the tokenizer's size, which only reading the data would tell.
_USUAL_VOCABULARY = 32_000
# GB/s, by the number of GPUs: NVLink within a node, and a network between nodes.
_USUAL_BANDWIDTHS = {1: math.inf, 8: 200.0, 64: 25.0}
_SOURCE_KEYS = (
    "path", "text_column", "columns", "encoding", "strict", "sample_by", "name", "revision", "streaming",
)  # fmt: skip
# eval's settings: the config keys of training that bear on a model's loss.
_EVAL_KEYS = (
    *(f"data.{name}" for name in (*_SOURCE_KEYS, "special_tokens", "cache_dir", "mask_documents")),
    "data.chat_template",
    "data.train_on",
    "precision",
    "train.seq_len",
    "train.micro_batch_size",
    "train.eval_sequences",
    "train.reuse_weights",
)
# For a model that comes with no run's config.
_PRETRAINED = {"precision": "fp32", "train.seq_len": 1024, "train.micro_batch_size": 4}


def _parser_of_settings(command: str, about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"galore-fp8 {command}", description=about)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train: model=llama_7b")
    parser.add_argument("--config-dir", metavar="DIR", help="further choices for the groups, as for train")
    return parser


def smoke(argv: list[str]) -> int:
    about = "Check every kernel against plain fp32 arithmetic. Under a launcher, check the collectives too."
    arguments = _parser_of_settings("smoke", about).parse_intermixed_args(argv)
    config = load_config(arguments.overrides, arguments.config_dir)

    import torch

    from galore_fp8.kernels.dispatch import describe_paths
    from galore_fp8.smoke import checks, compile_ahead, helpers_that_fit, run_check
    from galore_fp8.tools.bench.timing import compare
    from galore_fp8.training.build import model_config
    from galore_fp8.training.device import device_name, usable_precision
    from galore_fp8.training.parallel import join_world

    world = join_world(config.parallel.timeout_minutes)
    device = world.device
    sized = config.model.pretrained is not None or config.model.vocab_size is not None
    model = model_config(config, 1 if sized else _USUAL_VOCABULARY)
    fp8, paths = usable_precision(config.precision, device) == "fp8", describe_paths(device)
    say = functools.partial(print, flush=True) if world.is_main else lambda *_: None
    say(f"{device_name(device)}, torch {torch.__version__}")
    on_rank = f" on rank {world.rank}" if world.size > 1 else ""
    rows, faults = [["kernel", "sizes", "path", "error", "allowed", "time", "result"]], []
    with compile_ahead(model, fp8, device, helpers_that_fit(device) if world.is_main else 0):
        for check in checks(fp8):
            verdict = run_check(check, model, fp8, device)
            sizes = error = allowed = "-"
            if probe := verdict.probe:
                sizes = "×".join(map(str, probe.sizes))
                error, allowed = f"{verdict.error:.1e}", f"{probe.tolerance:.1e}"
            result = "FAULT" if verdict.fault else "ok"
            rows.append([check.kernel, sizes, paths[check.family], error, allowed, "-", result])
            if verdict.fault:
                faults.append(f"error: the {check.kernel} kernel{on_rank} {verdict.fault}\n")
    # Only now is the GPU free of the helpers. All the inputs would not fit at once, so they are made anew.
    for check, row in zip(checks(fp8), rows[1:], strict=True):
        if probe := run_check(check, model, fp8, device).probe:
            try:
                row[-2] = format_seconds(compare({"": probe.call}, device=device, rounds=3)[""])
            except RuntimeError as failure:  # The verdicts are still worth having.
                cause = first_line(failure)
                faults.append(f"error: the {check.kernel} kernel{on_rank} could not be timed: {cause}\n")
    say(format_table(rows, text_columns=3))
    if any(row[-2] == NOISE for row in rows):
        say(NOISE_NOTE)
    faults = [fault for theirs in world.setup.gather(faults) for fault in theirs]
    if world.size > 1 and not faults:  # After a faulty kernel, a device may no longer answer.
        table, faults = _collectives(world)
        say(f"\n{table}")
    sys.stderr.writelines(faults if world.is_main else [])
    world.steps.max(0)  # The launcher ends every rank as soon as one fails.
    return 1 if faults else 0


def _collectives(world: "World") -> tuple[str, list[str]]:
    from galore_fp8.training.parallel.collectives import check_collectives

    rows, faults = [[f"over {world.size} ranks", "MiB", "GB/s sent by each", "result"]], []
    for name, size, speed, wrong in check_collectives(world):
        rows.append([name, str(size >> 20), f"{speed / 1e9:.3g}", "FAULT" if wrong else "ok"])
        faults += [f"error: {name} gives a wrong result on rank {rank}\n" for rank in wrong]
    return format_table(rows), faults


def estimate(argv: list[str]) -> int:
    about = "Predict a run's peak GPU memory by part, and its step. It needs no GPU, and reads no data."
    parser = _parser_of_settings("estimate", about)
    parser.add_argument(
        "--card", type=float, metavar="GIB", help="also list the presets and ranks that fit it"
    )
    parser.add_argument(
        "--bandwidth", type=float, metavar="GB/S", help="between GPUs, as `make smoke NPROC=n` prints it"
    )
    arguments = parser.parse_intermixed_args(argv)
    if arguments.bandwidth is not None and not 0 < arguments.bandwidth < math.inf:
        raise ValueError(f"--bandwidth must be above 0, not {arguments.bandwidth:g}")
    asked = load_config(arguments.overrides, arguments.config_dir)

    from galore_fp8.training import estimate as memory
    from galore_fp8.training import plan
    from galore_fp8.training.device import CONTEXT_GIB, GIB

    model, limit = memory.model_without_data(asked), asked.train.memory_limit_gib
    config = asked if limit is None else plan.fastest(asked, model, 1, limit)[0]
    parts = memory.estimate(config, model)
    total, sizes = sum(parts.values()), memory.Sizes(config, model)
    tokens = f"{config.train.micro_batch_size} × {config.train.seq_len}"
    print(f"{sizes.parameters:,} parameters, {tokens} tokens at a time, on one GPU\n")
    for part, size in (parts | {"peak reserved": total}).items():
        print(f"{part:30}{size / GIB:8.2f} GiB")
    print("\nThe CUDA context comes on top of what torch reserves.")
    if config.parallel.strategy == "fsdp":
        print("Several GPUs would divide the weights, gradients and moments among them, as below.")
    if chosen := plan.differences(asked, config):
        print(f"The limit chooses {plan.spell(chosen)}")
    if limit is not None and total > limit * GIB:
        print(f"This is above train.memory_limit_gib={limit:g}; {plan.remedy(asked, model, 1, limit)}.")
    _print_predictions(asked, model, arguments.bandwidth)
    if arguments.card is not None:
        room = arguments.card - CONTEXT_GIB
        if not _print_choices(arguments.overrides, arguments.config_dir, model.hidden_size, room):
            fits = plan.fastest(asked, model, 1, room)[1] <= room
            advice = "they fit under that limit" if fits else plan.remedy(asked, model, 1, room)
            print(f"None of these fits. As for your own settings: {advice}.")
    return 0


def _print_predictions(config: Config, model: "Architecture", bandwidth: float | None) -> None:
    from galore_fp8.training.device import GIB
    from galore_fp8.training.prediction import predict

    rows = [["GPUs", "tokens a step", "GiB on each", "GB sent by each", "at GB/s", "step", "tokens/s"]]
    for ranks, usual in _USUAL_BANDWIDTHS.items():
        speed = bandwidth or usual
        tokens, peak, sent, quickest, slowest = predict(config, model, ranks, speed * 1e9)
        times = dict.fromkeys(map(format_seconds, (quickest, slowest)))
        rates = dict.fromkeys(f"{float(f'{tokens / seconds:.2g}'):,.0f}" for seconds in (slowest, quickest))
        wire = [f"{sent / 1e9:.2f}", f"{speed:g}"] if ranks > 1 else ["", ""]
        rows.append(
            [str(ranks), f"{tokens:,}", f"{peak / GIB:.1f}", *wire, " to ".join(times), " to ".join(rates)]
        )
    print(f"\nA prediction, not a measurement, for H200s under parallel={config.parallel.strategy}:")
    print(format_table(rows, 0))
    print("The quicker figure hides all sending behind the work, the slower none. Small models take longer.")


def _print_choices(overrides: list[str], config_dir: str | None, width: int, limit: float) -> bool:
    """Returns whether any fits."""
    from galore_fp8.training import plan
    from galore_fp8.training.estimate import model_without_data

    ranks = dict.fromkeys(max(1, width // share) for share in (2, 4, 8, 16))
    choices = [
        "optim=muon",
        "optim=muon optim.moments=8bit",
        "optim=muon optim.moments=8bit optim.gradient=momentum",
        *(f"optim=galore optim.rank={r}" for r in ranks),
    ]
    replaced = ("optim", "optim.rank", "optim.moments", "optim.gradient", "train.memory_limit_gib")
    kept = [word for word in overrides if word.partition("=")[0] not in replaced]
    kept.append(f"train.memory_limit_gib={limit}")
    rows = [["with", "GiB", "fits", "micro-batch", "recomputes"]]
    for choice in choices:
        try:
            asked = load_config([*kept, *choice.split()], config_dir)
            config, gib = plan.fastest(asked, model_without_data(asked), 1, limit)
        except ValueError:
            if "optim.gradient=momentum" in choice:  # Experts, FSDP and Adam's rules do not take it.
                continue
            raise
        fits, recomputes = (
            "yes" if x else "no" for x in (gib <= limit, config.model.activation_checkpointing)
        )
        rows.append([choice, f"{gib:.1f}", fits, str(config.train.micro_batch_size), recomputes])
    print(f"\nFrom the highest rank down, each with train.memory_limit_gib={limit:g}:")
    print(format_table(rows))
    return any(row[2] == "yes" for row in rows)


def evaluate(argv: list[str]) -> int:
    about = "Print a model's loss and perplexity as JSON, on data.path or its own held-out text."
    parser = argparse.ArgumentParser("galore-fp8 eval", description=about)
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a transformers folder or a Hub name")
    parser.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE", help=", ".join(_EVAL_KEYS))
    arguments = parser.parse_args(argv)
    given = {"train.eval_sequences": 0} | dict(map(_setting, arguments.settings))

    from galore_fp8.tools.evaluate import evaluate_pretrained, evaluate_run

    folder, own_data = Path(arguments.model).expanduser(), given.get("data.path") is None
    if (folder / RECORD).exists():
        if not own_data:  # how the run read its own data says nothing of this
            reset = (*_SOURCE_KEYS, "mix", "chat_template")
            given = {f"data.{name}": getattr(Config().data, name) for name in reset} | given
        result = evaluate_run(folder, _changed(read_run(folder).config, given), own_data=own_data)
    elif own_data:
        raise ValueError(
            f"{arguments.model} is not a run's folder, so it has no held-out text; give data.path"
        )
    else:
        result = evaluate_pretrained(arguments.model, _changed(Config(), _PRETRAINED | given))
    print(json.dumps({key: value if math.isfinite(value) else None for key, value in result.items()}))
    return 0


def _setting(argument: str) -> tuple[str, Any]:
    key, equals, _ = argument.partition("=")
    if not equals:
        raise ValueError(f"expected KEY=VALUE, such as data.path={argument}")
    if key not in _EVAL_KEYS:
        raise ValueError(f"eval does not take {key}; it takes {', '.join(_EVAL_KEYS)}")
    with plain_errors():
        return key, OverridesParser.create().parse_overrides(quote_text([argument]))[0].value()


def _changed(config: Config, settings: dict[str, Any]) -> Config:
    values = config.flat() | settings
    return Config.from_dict(nest(values | ({"model.dtype": "fp32"} if values["precision"] == "fp32" else {})))


def export(argv: list[str]) -> int:
    about = "Write a run's newest checkpoint and its tokenizer as a folder that transformers loads."
    parser = argparse.ArgumentParser("galore-fp8 export", description=about)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="a run, or a checkpoints/step_* of it")
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--fp8", action="store_true", help="store the layers' matrices in 128×128 FP8 blocks")
    arguments = parser.parse_args(argv)

    from galore_fp8.tools.export import export_run

    step = export_run(arguments.run_dir.expanduser(), arguments.out_dir.expanduser(), fp8=arguments.fp8)
    print(f"wrote the weights of step {step} to {arguments.out_dir}")
    return 0


def generate(argv: list[str]) -> int:
    about = "Print how a model continues a prompt, or with a chat template how it answers."
    parser = argparse.ArgumentParser("galore-fp8 generate", description=about)
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a transformers folder or a Hub name")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="by default 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="by default 0: greedy")
    arguments = parser.parse_args(argv)
    if arguments.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be 1 or more, not {arguments.max_new_tokens}")
    if not 0 <= arguments.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, not {arguments.temperature}")

    from galore_fp8.tools.generate import generate_text

    print(generate_text(arguments.model, arguments.prompt, arguments.max_new_tokens, arguments.temperature))
    return 0
