"""Renders traces as text, or as one self-contained web page."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib import resources

import jinja2

from grms_luigi.inspection.trace.page_graph import PageGraph
from grms_luigi.inspection.trace.tracer import Record, Trace, format_value
from grms_luigi.tasks.step import LOG_INPUT

_CONTROL_CHARACTER = re.compile(r"[\0-\x1f\x7f-\x9f]")


def render_text(full_trace: Trace, key_id: str | None = None) -> Iterator[str]:
    """Yield the lines that show each phase, limited to the lineage of `key_id` if it is given."""
    trace = full_trace if key_id is None else full_trace.filter_by_id(key_id)

    def format_share(shown_records: list[Record], all_records: list[Record], noun: str) -> str:
        total = _format_count(len(all_records), noun)
        return total if key_id is None else f"{len(shown_records):,} of {total}"

    input_share = format_share(trace.inputs, full_trace.inputs, "record")
    pair_share = format_share(trace.pairs, full_trace.pairs, "pair")
    yield f"{_format_heading(trace)}: {trace.job.description}"
    yield ""
    yield f"Map: {input_share} from {_format_origin(trace)}, {pair_share} emitted"
    shown_records = {*trace.pairs, *trace.outputs}
    for record in trace.inputs:
        yield from _format_derivation(record.text, record, shown_records)
    yield ""
    if not trace.job.reducer:
        yield "There is no shuffle and no reducer: what the mappers emit is the output."
        return
    yield f"Shuffle: {format_share(trace.groups, full_trace.groups, 'group')}"
    for group in trace.groups:
        yield f"  {_escape_controls(group.text)}"
    yield ""
    yield f"Reduce: {format_share(trace.outputs, full_trace.outputs, 'record')} written"
    for group in trace.groups:
        label = f"{format_value(group.key)}\t({_format_count(len(group.value), 'value')})"
        yield from _format_derivation(label, group, shown_records)
        yield from _format_explanation(group, indent=4)


def render_page(title: str, traces: list[Trace], key_id: str | None = None) -> str:
    graph = PageGraph(traces, key_id)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_count": _format_count,
        "format_heading": _format_heading,
        "format_origin": _format_origin,
    }
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    template = environment.from_string(resources.files().joinpath("trace_page.html").read_text("utf-8"))
    script = resources.files().joinpath("trace_page.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return template.render(
        title=title, traces=traces, key_id=key_id, graph=graph.to_json(), script=script, script_hash=script_hash
    )


def _format_derivation(label: str, record: Record, shown_records: set[Record]) -> Iterator[str]:
    yield f"  {_escape_controls(label)}"
    derived_records = [derived for derived in record.derived_records if derived in shown_records]
    if not derived_records:
        yield "    -> nothing"
    for derived in derived_records:
        yield f"    -> {_escape_controls(derived.text)}"
        yield from _format_explanation(derived, indent=9)


def _format_explanation(record: Record, indent: int) -> Iterator[str]:
    for line in record.explain_parts(record.list_parts()):
        yield " " * indent + _escape_controls(line)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_heading(trace: Trace) -> str:
    return f"Step {trace.job.number}, {trace.job.name}"


def _format_origin(trace: Trace) -> str:
    return " and ".join("the input" if number == LOG_INPUT else f"step {number}" for number in trace.job.input_numbers)


def _escape_controls(text: str) -> str:
    """Escape the control characters that an id may contain, so that a terminal does not interpret them."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text.replace("\t", "  "))
