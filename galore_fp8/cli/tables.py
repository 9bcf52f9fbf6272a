"""Tables, for the terminal and in Markdown."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

NOISE = "noise"
NOISE_NOTE = "Some times were lost in noise, and the rest may be off. Is another process using this GPU?"


def format_table(rows: Sequence[Sequence[str]], text_columns: int = 1, *, markdown: bool = False) -> str:
    """The first row is the header. Columns after the first `text_columns` align to the right."""
    table = Table(box=box.MARKDOWN if markdown else box.SIMPLE_HEAD, show_edge=markdown, pad_edge=markdown)
    for index, title in enumerate(rows[0]):
        table.add_column(title, justify="left" if index < text_columns else "right")
    for row in rows[1:]:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=2**16, color_system=None, markup=False, emoji=False).print(table)
    header, rule, *body = (line.rstrip() for line in text.getvalue().splitlines() if line.strip())
    rule = ":|".join(rule.rsplit("-|", len(rows[0]) - text_columns))  # Markdown's mark of right alignment
    return "\n".join([header, rule, *body])


def format_seconds(seconds: float) -> str:
    if not seconds:
        return NOISE
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
