"""Rewrites what stands between `<!-- figures -->` and `<!-- end -->` in the page."""

import re
from pathlib import Path

from benchmarks.figures.tables import section
from benchmarks.results import Results
from benchmarks.scenarios import SCENARIOS

_BLOCK = re.compile(r"(<!-- figures -->\n).*?(<!-- end -->)", re.DOTALL)


def rewrite_page(page: Path, results: Results) -> None:
    parts = [
        section(name, scenario, results[name]) for name, scenario in SCENARIOS.items() if name in results
    ]
    if missing := [f"`{name}`" for name in SCENARIOS if name not in results]:
        parts.append(f"### Not measured\n\n{', '.join(missing)}.")
    figures = "\n\n".join(parts)
    text = _BLOCK.sub(lambda found: f"{found[1]}\n{figures}\n\n{found[2]}", page.read_text("utf-8"))
    page.write_text(text, encoding="utf-8")
