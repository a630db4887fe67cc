"""Prints text from a server or a user so that it stays plain text on a terminal."""

import click


def one_line(text: str) -> str:
    from repro.analysis.wording import printable

    return " ".join(printable(text).split())


def table(lines: list[tuple[str, ...]]) -> None:
    """Prints a Markdown table, padded so that it also reads well on a terminal."""
    lines = [tuple(map(one_line, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo()
    for line in (lines[0], tuple("-" * width for width in widths), *lines[1:]):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        click.echo(f"| {' | '.join(cells)} |")
