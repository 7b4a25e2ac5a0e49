"""audit.html: one file that needs no network.

The summary and the table are plain HTML. Each cell's detail is JSON that the page parses only when it is opened,
which is what lets a thousand cells open at once.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from driftmatrix.audit.axes import axes_of
from driftmatrix.audit.batches import FIGURES_NOTE, SHARES_NOTE, batches, figures_table, plots, shares_table
from driftmatrix.audit.coverage import PARITY, missed_expectations, not_covered, provenances
from driftmatrix.audit.detail import detail
from driftmatrix.audit.figures import error_of, figures
from driftmatrix.audit.findings import Distinct, distinct, finding_text
from driftmatrix.audit.glossary import TERMS, stage_in_words
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.pictures import MAP_SCALE
from driftmatrix.audit.row import fails, live_rows, numbered, passes, repro_of, tokens_differ
from driftmatrix.audit.rules import telling_keys
from driftmatrix.audit.summary import is_self_test, verdict_counts
from driftmatrix.audit.text import one_line, spans, visible
from driftmatrix.verdict import FAILS, HOLDS, VERDICTS

PAGE = Path(__file__).with_name("page")
SIGNS = {"drift": "✕", "error": "!", "inconclusive": "?", "noise": "≈", "exact": "=", "skipped": "-"}
ROWS_AT_FIRST = 100  # laying out a table is most of what opening the page costs


def pieces(audit: Audit) -> Iterator[str]:
    axes, self_test = axes_of(audit.rows), is_self_test(audit.rows)
    passages: dict[str, int] = {}
    cells = [
        {
            "number": number,
            "row": row,
            "label": axes.label(row),
            "axes": [one_line(axes.shown(row, key)) for key in axes.varying],
            "figures": figures(row),
            "brief": finding_text(row, brief=True),
            "repro": repro_of(row, audit.gate),
            "passes": passes(row, audit.gate),
            "fails": fails(row, audit.gate),
            "differs": tokens_differ(row),
            "worst": error_of(row),
        }
        for number, row, _ in numbered(audit.rows)
    ]
    shared = {
        "axes": [one_line(key) for key in axes.varying],
        "telling": [axes.varying.index(key) for key in telling_keys(audit.rows, audit.gate) if key in axes.varying],
        "verdicts": VERDICTS,
        "signs": SIGNS,
        "fixed": {one_line(key): one_line(value) for key, value in axes.fixed.items()},
        "map_scale": MAP_SCALE,
        "rows_at_first": ROWS_AT_FIRST,
        "plots": plots(audit.rows),
    }
    notable = _notable(cells)
    stages = dict.fromkeys(filter(None, (stage_in_words(row.stage) for row in audit.rows)))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["breakable"] = _breakable
    return environment.get_template("audit.html.j2").generate(
        audit=audit,
        state="skipped" if self_test else {HOLDS: "noise", FAILS: "drift"}.get(audit.exit_code, "inconclusive"),
        self_test=self_test,
        notable=notable,
        leading=_one_for_each(notable, distinct(audit.rows))[:3],
        terms=TERMS,
        summary=audit.summary.splitlines(),
        stages=list(stages),
        counts=verdict_counts(audit.rows),
        axes=axes,
        cells=cells,
        has_operators=int(any(row.operator for row in audit.rows)),
        missed=[(*miss, spans(numbers)) for miss, numbers in missed_expectations(audit.rows).items()],
        batches=[(title, figures_table(sides), shares_table(sides)) for title, sides in batches(audit.rows)],
        batch_notes=(FIGURES_NOTE, SHARES_NOTE),
        not_covered=not_covered(audit.rows),
        parity=PARITY,
        provenance=provenances(audit.rows),
        signs=SIGNS,
        rows_at_first=ROWS_AT_FIRST,
        shared=_script_data(shared),
        details=(_script_data(detail(row, passages, audit.gate)) for row in live_rows(audit.rows)),
        passages=passages,
        script_data=_script_data,
        style=_source("audit.css"),
        script=_source("dom.js", "readout.js", "charts.js", "detail.js", "find.js", "overview.js", "rollouts.js"),
    )


def _notable(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The cells that do not pass, the worst first; or if all do, those whose tokens differ."""
    failing = [cell for cell in cells if not cell["passes"]]
    ranked = sorted(
        failing, key=lambda cell: (not cell["fails"], VERDICTS.index(cell["row"].verdict), -(cell["worst"] or 0))
    )
    return ranked or [cell for cell in cells if cell["differs"]]


def _one_for_each(cells: list[dict[str, Any]], groups: list[Distinct]) -> list[dict[str, Any]]:
    """The first of the cells that share a finding."""
    group_of = {number: index for index, group in enumerate(groups) for number in group.numbers}
    first: dict[int, dict[str, Any]] = {}
    for cell in cells:
        first.setdefault(group_of[cell["number"]], cell)
    return list(first.values())


def _breakable(text: str) -> Markup:
    """A path or a key that a narrow column may break after its dots and slashes."""
    return Markup("<wbr>").join(re.split(r"(?<=[/=,])|(?<=\.)(?!\d+$)", visible(text)))


def _script_data(data: object) -> Markup:
    """JSON for a script element, which only `<` can end."""
    return Markup(json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"))


def _source(*names: str) -> Markup:
    return Markup("\n".join((PAGE / name).read_text(encoding="utf-8") for name in names))
