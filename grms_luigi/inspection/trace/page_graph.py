"""Selects the records of a trace's page, and links each of their parts to the parts that contribute to it."""

from collections.abc import Iterator
from typing import Any

from grms_luigi.inspection.trace.tracer import Part, Record, RecordType, Trace

type Node = tuple[Record, Part]


class PageGraph:
    """All parts of all records, or with `key_id` the parts that name that id and those that contribute to them."""

    def __init__(self, traces: list[Trace], key_id: str | None = None) -> None:
        self.sources_by_node: dict[Node, list[Node]] = {}
        pending_nodes = [node for trace in traces for node in _select_nodes(trace, key_id)]
        while pending_nodes:
            record, part = node = pending_nodes.pop()
            if node not in self.sources_by_node:
                self.sources_by_node[node] = record.find_sources(part)
                pending_nodes += self.sources_by_node[node]
        shown_records = {record for record, _ in self.sources_by_node}
        self.columns = [self._select_columns(trace, shown_records, key_id) for trace in traces]

    @staticmethod
    def _select_columns(trace: Trace, shown_records: set[Record], key_id: str | None) -> list[list[Record]]:
        inputs, *phases = ([record for record in phase if record in shown_records] for phase in trace.phases)
        if key_id is not None:  # omit the inputs that are shown only for another step
            sources = {pair.sources[0] for pair in phases[0]}
            inputs = [record for record in inputs if record in sources or record.has_key_id(key_id)]
        return [inputs, *phases]

    def to_json(self) -> dict[str, Any]:
        """Return the data of `trace_page.js`, in which records and nodes refer to each other by index."""
        records = dict.fromkeys(record for columns in self.columns for column in columns for record in column)
        record_indices = {record: index for index, record in enumerate(records)}
        node_indices = {node: index for index, node in enumerate(self.sources_by_node)}
        texts = []
        for record in records:
            parts = [part for part in record.list_parts() if (record, part) in node_indices]
            texts.append([record.format_parts(parts), *record.explain_parts(parts)])
        return {
            "texts": texts,
            "nodeRecords": [record_indices[record] for record, _ in node_indices],
            "nodeSources": [[node_indices[node] for node in sources] for sources in self.sources_by_node.values()],
            "steps": [[[record_indices[record] for record in column] for column in step] for step in self.columns],
        }


def _select_nodes(trace: Trace, key_id: str | None) -> Iterator[Node]:
    for record in (record for phase in trace.phases for record in phase):
        if key_id is None or _is_about_id(record, key_id):
            yield from ((record, part) for part in record.list_parts())


def _is_about_id(record: Record, key_id: str) -> bool:
    """Return whether `key_id` is in the key of `record` or of its group, or is a field of its value."""
    if record.has_key_id(key_id):
        return True
    if record.type is RecordType.OUTPUT and record.sources[0].has_key_id(key_id):
        return True
    return record.type is not RecordType.LOG and isinstance(record.value, tuple) and key_id in record.value
