"""Escapes text for Markdown and LaTeX, and formats LaTeX tables."""

import re
import unicodedata

import pandas as pd

from dae_jax.errors import escape_control_characters

# An underscore between two alphanumeric characters is not emphasis, and stays readable.
_MARKDOWN_PATTERN = re.compile(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Pi Sigma Phi Psi Omega"
)
_GREEK_COMMANDS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΠΣΦΨΩ", _GREEK_NAMES.split(), strict=True))
# tabulate's LaTeX escaping omits |, a leading [ or *, and the characters that pdflatex rejects.
_LATEX_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"$\\{name}$" for character, name in _GREEK_COMMANDS.items()}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$"}
)
_LATEX_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030c\u0327", "`'^~\"vc", strict=True))


def escape_markdown(text: str) -> str:
    """Returns Markdown that renders as the literal `text`, on one line."""
    text = _MARKDOWN_PATTERN.sub(r"\\\g<0>", escape_control_characters(text))
    return text.translate(_MARKDOWN_ENTITIES)


def escape_latex(text: str) -> str:
    r"""Returns ASCII LaTeX for the literal `text`; an unsupported character becomes a code point.

    Examples:
        >>> print(escape_latex("λ_é 5% 中"))
        $\lambda$\_\'{e} 5\% U+4E2D
    """
    text = "".join(map(_escape_latex_character, escape_control_characters(text)))
    return re.sub("-(?=-)", "-{}", text)


def _escape_latex_character(character: str) -> str:
    if character.isascii() or character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and (accent := _LATEX_ACCENTS.get("".join(accents))):
        return f"\\{accent}{{{letter}}}"
    return f"U+{ord(character):04X}"


def _format_latex_cell(text: str) -> str:
    """Returns `text` in math mode if it is a number or an interval, and escaped otherwise."""
    if match := re.fullmatch(r"([-+]?[0-9.]+(?: ± [0-9.]+)?)( \(n=[0-9]+\))?", text):
        return "$" + match[1].replace("±", r"\pm") + "$" + (match[2] or "")
    if match := re.fullmatch(r"([0-9.]+)e([-+][0-9]+)", text):
        return rf"${match[1]} \times 10^{{{int(match[2])}}}$"
    return r"$\infty$" if text == "inf" else escape_latex(text)


def format_latex(cells: pd.DataFrame) -> str:
    """Returns a booktabs `tabular` environment for a frame of text."""
    header, *rows = (
        " & ".join(map(_format_latex_cell, row)) + r" \\" for row in [cells, *cells.to_numpy()]
    )
    start = rf"\begin{{tabular}}{{{'l' * cells.shape[1]}}}"
    lines = [start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
