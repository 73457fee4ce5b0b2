"""Tables and plots, and their places in docs/performance.md."""

import re
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib import figure as plotting
from matplotlib import rc_context

from bench.turns import Samples


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def with_spread(samples: list[float], unit: float) -> str:
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return f"{number(middle / unit)} ± {(high - low) / 2 / middle:.0%}"


def ratio(over: list[float], under: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(over, under, strict=True))


def overhead(own: list[float], alone: list[float]) -> float:
    return statistics.median(one - other for one, other in zip(own, alone, strict=True))


def table(rows: Iterable[Mapping[str, str]]) -> str:
    rows = list(rows)
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(page: Path, name: str, text: str) -> None:
    """Replaces what stands between the marks `<!-- name -->` and `<!-- end -->`."""
    marks = re.compile(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)")
    changed, count = marks.subn(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", page.read_text())
    if count != 1:
        raise SystemExit(f"{page} has no place for {name}")
    page.write_text(changed)


def plot(path: Path, title: str, samples: Samples, sizes: Mapping[str, int]) -> None:
    figure = plotting.Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in next(iter(samples.values())):
        times = [statistics.median(each[name]) * 1e6 for each in samples.values()]
        style = {"color": "black", "linewidth": 2.5} if name == "Roundel" else {"linewidth": 1.2}
        axes.loglog([sizes[case] for case in samples], times, label=name, **style)
    ticks = list(samples)[::2]
    axes.set_xticks([sizes[case] for case in ticks], ticks)
    axes.minorticks_off()
    axes.set(title=title, ylabel="microseconds")
    axes.legend(frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "roundel"}):
        figure.savefig(path, metadata={"Date": None})
