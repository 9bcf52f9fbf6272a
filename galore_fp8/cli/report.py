"""`galore-fp8 report`."""

import argparse
from pathlib import Path

DESCRIPTION = "Compare the runs under DIR: write report.md, report.csv, loss_tokens.png and loss_time.png."


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="galore-fp8 report", description=DESCRIPTION)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write (default: DIR)")
    parser.add_argument(
        "--target",
        metavar="LOSS",
        help="time the runs to this loss, or to the final one of the row with this name "
        "(default: that of the best AdamW, or else of the last row)",
    )
    arguments = parser.parse_args(argv)

    from galore_fp8.tools.sweep import plots, tables  # Only now: they take seconds to load.
    from galore_fp8.tools.sweep.summary import summarize

    summary = summarize(arguments.folder.expanduser(), arguments.target)
    out = (arguments.out or arguments.folder).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    figures = plots.write_plots(summary, out)
    text = tables.markdown(summary)
    links = "".join(f"\n![{caption}]({name})\n" for name, caption in figures.items())
    (out / "report.md").write_text(text + links, encoding="utf-8")
    (out / "report.csv").write_text(tables.csv_text(summary), encoding="utf-8", newline="")
    print(f"{text}\nThe tables and plots are in {out}")
    return 0
