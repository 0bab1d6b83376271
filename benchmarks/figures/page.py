"""Rewrites what stands between `<!-- NAME -->` and `<!-- end -->` in the page."""

import re
from pathlib import Path

from benchmarks.figures import tables
from benchmarks.figures.chart import draw_chart
from benchmarks.results import Results

_CHART = "benchmark.svg"
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def rewrite_page(page: Path, results: Results) -> None:
    makers = (tables.machines, tables.peers, tables.targets, tables.workloads, tables.state, tables.answers)
    blocks = {make.__name__: make(results) for make in makers}
    if measured := [name for name in tables.COMPARED if "per_s" in results.get(name, {})]:
        draw_chart(page.with_name(_CHART), results, measured)
        blocks["peers"] = f"![Clicks a second, CPU and memory of each engine]({_CHART})\n\n{blocks['peers']}"
    text = _BLOCK.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", page.read_text("utf-8"))
    page.write_text(text, encoding="utf-8")
