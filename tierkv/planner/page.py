"""A plan as one HTML file, with no script and nothing to fetch."""

import math
from html import escape
from pathlib import Path

from tierkv.planner import proposal, wording
from tierkv.planner.figures import Figures
from tierkv.planner.wording import Section, dollars, duration
from tierkv.sizes import format_size

OPENING = '<!doctype html>\n<html lang="en" class="tierkv-plan">'


def _tag(name: str, text: str, kind: str = "") -> str:
    return f"<{name}{kind and f' class={kind}'}>{escape(text)}</{name}>"


def _table(section: Section) -> str:
    rows = [("th", section.header), *(("td", row) for row in section.rows)]
    body = "".join(f"<tr>{''.join(_tag(name, cell) for cell in row)}</tr>" for name, row in rows)
    return f"<div class=table><table>{body}</table></div>"


def _bars(bars: list[tuple[str, float, str, str]]) -> str:
    """Each has a label, a value, the value in words, and a colour."""
    most = max(value for _, value, _, _ in bars) or 1
    cells = (
        f'{_tag("span", label)}<i style="width:{max(value, 0) / most:.2%};background:var(--{colour})"></i>'
        + _tag("span", words)
        for label, value, words, colour in bars
    )
    return f"<div class=bars>{''.join(cells)}</div>"


def _step(most: float) -> float:
    """A round step of which five or fewer reach `most`."""
    power = 10.0 ** math.floor(math.log10(most / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= most)


def _curve(found: Figures) -> str:
    """Positions are percentages, so that the plot fits any width and its text keeps its size."""
    if not (ceiling := found["curve"][-1]["hit_ratio"]):
        return _tag("p", "No block is used twice.")
    tiers, knee = found["tiers"], found["knee"]
    held = max(tier["capacity_bytes"] * (found["disk"]["ratio"] if n == "disk" else 1) for n, tier in tiers.items())
    flat = next(point["capacity_bytes"] for point in found["curve"] if point["hit_ratio"] >= 0.995 * ceiling)
    reach = max(flat, min(held, 4 * flat))
    unit = 1024 ** min(4, int(math.log(reach, 1024)))
    x_step, y_step = _step(reach / unit) * unit, _step(ceiling)
    columns, rows = math.ceil(reach / x_step), math.ceil(ceiling / y_step)

    def place(nbytes: float, ratio: float) -> tuple[float, float]:
        return 100 * min(1, nbytes / (columns * x_step)), 100 - 100 * ratio / (rows * y_step)

    def mark(nbytes: float, ratio: float, colour: str, radius: int) -> str:
        x, y = place(nbytes, ratio)
        return f'<circle cx="{x:.2f}%" cy="{y:.2f}%" r="{radius}" fill="var(--{colour})"/>'

    parts, unit_name = [], format_size(unit).split()[1]
    for row in range(rows + 1):
        y = f"{100 - 100 * row / rows:.2f}%"
        parts.append(f'<line x2="100%" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="-8" y="{y}" dy="4" text-anchor="end">{100 * row * y_step:.3g}%</text>')
    for column in range(columns + 1):
        size = f"{column * x_step / unit:,g}"
        parts.append(f'<text x="{column / columns:.2%}" y="100%" dy="20" text-anchor="middle">{size}</text>')
    shown = [point for point in found["curve"] if point["capacity_bytes"] <= columns * x_step]
    points = [place(point["capacity_bytes"], point["hit_ratio"]) for point in shown]
    line = " ".join(f"{x:.2f},{y:.2f}" for x, y in [*points, (100, points[-1][1])])
    parts += [
        f'<text x="50%" y="100%" dy="42" text-anchor="middle">Capacity, {unit_name} of KV</text>',
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{line}"/></svg>',
        mark(knee["capacity_bytes"], knee["hit_ratio"], "knee", 9),
        mark(held, found["hit_ratio"], "disk", 6),
    ]
    legend = {
        "host": "one LRU tier",
        "knee": f"its knee: {knee['hit_ratio']:.1%} at {format_size(knee['capacity_bytes'])}",
        "disk": f"this plan: {found['hit_ratio']:.1%}, with {format_size(int(held))} in its largest tier",
    }
    keys = "".join(f'<span><i style="background:var(--{colour})"></i>{text}</span>' for colour, text in legend.items())
    plot = f'<svg role="img" aria-label="Hit ratio against capacity">{"".join(parts)}</svg>'
    return f"<p class=legend>{keys}</p><figure>{plot}</figure>"


def as_html(found: Figures) -> str:
    (headline, *rest), sections = wording.answer(found), wording.sections(found)
    headline, _, flags = headline.removesuffix(")").partition(" (")
    month, first, total = found["per_month"], found["first_token_seconds"], found["input_tokens"]
    shares = [(word, found["tiers"][name]["hit_tokens"] / total, name) for name, word in wording.TIER_WORDS.items()]
    shares.append(("recomputed", 1 - found["hit_ratio"], "miss"))
    times = [
        (f"{rank}, {label}", first[key][rank], duration(first[key][rank]), colour)
        for rank in first["cached"]
        for label, key, colour in (("no tierkv", "engines_alone", "miss"), ("plan", "cached", "host"))
    ]
    money = [("hardware", month["hardware_dollars"], "knee"), ("GPU time saved", month["saved_dollars"], "disk")]
    body = [
        _tag("p", f"tierkv plan for {found['trace']['name']}", "soft"),
        _tag("h1", headline),
        _tag("code", flags),
        _cards(found, first["cached"]),
        *(_tag("p", line) for line in rest),
        *(_tag("p", line, "warning") for line in found["warnings"]),
        _tag("h2", "Hit ratio against capacity"),
        _curve(found),
        _tag("h2", "Where input tokens come from"),
        _bars([(label, share, f"{share:.1%}", colour) for label, share, colour in shares]),
        _table(sections["tiers"]),
        _tag("p", wording.wear(found) or ""),
        _tag("h2", "Time to first token"),
        _bars(times),
        _tag("h2", "Money for a month"),
        _bars([(label, amount, dollars(amount), colour) for label, amount, colour in money]),
        _table(sections["providers"]),
    ]
    return _page(headline, body, found)


def fleet_as_html(found: Figures) -> str:
    (headline, *rest), plan = proposal.answer(found), found["plan"]
    colours = {"engine": "gpu", "host": "host", "disk": "disk", "shared": "knee"}
    shares = [
        (proposal.SOURCE_WORDS[name], share, colours[name]) for name, share in plan["hit_ratio_by_source"].items()
    ]
    shares.append(("recomputed", 1 - plan["hit_ratio"], "miss"))
    body = [
        _tag("p", f"tierkv plan for {found['trace']['name']}", "soft"),
        _tag("h1", headline),
        _cards(plan, plan["first_token_seconds"]),
        *(_tag("p", line) for line in rest),
        *(_tag("p", line, "warning") for line in found["warnings"]),
        _tag("h2", "The options"),
        _table(proposal.comparison(found)),
        _tag("p", proposal.COMPARISON_NOTE, "soft"),
        _tag("h2", "Where input tokens come from"),
        _bars([(label, share, f"{share:.1%}", colour) for label, share, colour in shares]),
        _tag("h2", "Settings"),
        _tag("p", proposal.command_note(found)),
        _tag("pre", found["command"]),
    ]
    return _page(headline, body, found)


def _cards(plan: Figures, first_token: Figures) -> str:
    cards = {
        "of input tokens hit": f"{plan['hit_ratio']:.1%}",
        "of hardware a month": dollars(plan["per_month"]["hardware_dollars"]),
        "saved a month, net": dollars(plan["per_month"]["net_dollars"]),
        "median first token": duration(first_token["p50"]),
    }
    cells = (f"<div>{_tag('b', value)}{label}</div>" for label, value in cards.items())
    return f"<div class=cards>{''.join(cells)}</div>"


def _page(headline: str, body: list[str], found: Figures) -> str:
    body = [
        *body,
        _tag("h2", "Assumptions"),
        f"<ul class=soft>{''.join(_tag('li', line) for line in found['assumptions'])}</ul>",
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    style = Path(__file__).with_name("report.css").read_text()
    head += f'<link rel="icon" href="data:,">{_tag("title", "tierkv plan: " + headline)}<style>{style}</style>'
    return "\n".join([OPENING, f"<head>{head}</head>", "<body>", *body, "</body></html>\n"])
