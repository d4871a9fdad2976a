"""Tables as CSV, Markdown and LaTeX. Users' text stays text in each."""

import re
from collections.abc import Callable

import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from tagray.report.export import to_csv
from tagray.report.tables import Cell, Table

# A character that LaTeX has no command for stays as it is, for XeLaTeX or LuaLaTeX to set.
_TO_LATEX = UnicodeToLatexEncoder(unknown_char_warning=False).unicode_to_latex


def csv(table: Table) -> str:
    """The title, the rows as they are printed, and the caption."""
    header, groups, _ = table.flat()
    rows = [[cell.text for cell in row] for group in groups for row in group]
    blank = [""] * (len(header) - 1)
    return to_csv(
        pd.DataFrame([[table.title, *blank], header, *rows, [" ".join(table.caption), *blank]]),
        False,
    )


def markdown(table: Table) -> str:
    header, groups, text_columns = table.flat()
    cell = _marked(_markdown_text, "**{}**", "<u>{}</u>")
    rule = ["---" if place < text_columns else "--:" for place in range(len(header))]
    rows = [map(_markdown_text, header), rule, *(map(cell, row) for g in groups for row in g)]
    lines = [f"### {_markdown_text(table.title)}", "", *(f"| {' | '.join(r)} |" for r in rows)]
    return "\n".join([*lines, "", _markdown_text(" ".join(table.caption))]).rstrip() + "\n"


def latex(table: Table) -> str:
    """A table environment, for the packages booktabs and graphicx."""
    header, groups, text_columns = table.flat()
    cell = _marked(_latex_text, r"\textbf{{{}}}", r"\underline{{{}}}")

    def line(cells: list[Cell]) -> str:
        # After \\ or a rule, a leading [ or * would be read as an option.
        return "  " + re.sub(r"^(?=[\[*])", "{}", " & ".join(map(cell, cells))) + r" \\"

    caption = _latex_text(" ".join([f"{table.title}.", *table.caption]))
    columns = "l" * text_columns + "r" * (len(header) - text_columns)
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{caption}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"  \toprule",
        line([Cell(name) for name in header]),
        *(text for rows in groups for text in (r"  \midrule", *map(line, rows))),
        r"  \bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _marked(escape: Callable[[str], str], best: str, second: str) -> Callable[[Cell], str]:
    return lambda cell: {1: best, 2: second}.get(cell.rank or 0, "{}").format(escape(cell.text))


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    escaped = _TO_LATEX(" ".join(text.split()))
    return escaped.replace("|", r"\textbar{}").replace("--", "-{}-")
