"""Runs jobs one record at a time, and links each record to the records that it was derived from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from grms_luigi import model
from grms_luigi.errors import ResourceLimitError
from grms_luigi.tasks.step import LOG_INPUT, Records

MAX_INPUT_ROWS = 500
MAX_RECORDS = 30_000  # over all phases: a few large baskets produce many pairs

# A part of a record's value: a key of a dict, an index of a list, or None for a value that has no parts. A group's
# part is the index of a pair with a part of that pair.
type Part = Any


class RecordLimitError(ResourceLimitError):
    """The traced jobs produce more records than `max_records`."""


class RecordType(Enum):
    LOG = auto()
    PAIR = auto()
    GROUP = auto()
    OUTPUT = auto()


class Lineage:
    """How a job's records follow from their sources. By default, each uses all of its source."""

    def find_input_parts(self, pair: Record, part: Part) -> list[Part]:
        """Return the parts of the mapper's input that contribute to `part` of `pair`."""
        [source] = pair.sources
        return [part] if pair.value is source.value else source.list_parts()

    def find_group_parts(self, output: Record, part: Part) -> list[Part]:
        """Return the parts of the reducer's group that contribute to `part` of `output`."""
        return output.sources[0].list_parts()

    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        """Yield the arithmetic of `parts`, where the record's sources alone do not show it."""
        yield from ()


class Job(NamedTuple):
    number: int
    name: str
    description: str
    input_numbers: tuple[int, ...]  # of earlier jobs, or LOG_INPUT
    mapper: Callable[[Any, Any], Records]
    reducer: Callable[[Any, list[Any]], Records] | None  # None for a map-only job
    format_line: Callable[[Any, Any], str]
    lineage: Lineage = Lineage()


@dataclass(eq=False, slots=True)
class Record:
    """An input line, a mapper's pair, a group after the shuffle, or an output line."""

    job: Job  # that emits it; for an input line, the first job
    type: RecordType
    key: Any
    value: Any
    sources: Sequence[Record]
    derived_records: list[Record] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.format_parts(self.list_parts())

    def has_key_id(self, key_id: str) -> bool:
        return key_id in self.key if isinstance(self.key, tuple) else key_id == self.key

    def list_parts(self) -> list[Part]:
        if self.type is RecordType.GROUP:
            return [(index, part) for index, pair in enumerate(self.sources) for part in pair.list_parts()]
        if self.value and isinstance(self.value, dict | list):
            return list(self.value if isinstance(self.value, dict) else range(len(self.value)))
        return [None]

    def find_sources(self, part: Part) -> list[tuple[Record, Part]]:
        """Return the records and their parts that contribute directly to `part`."""
        match self.type:
            case RecordType.LOG:
                return []
            case RecordType.GROUP:
                index, pair_part = part
                return [(self.sources[index], pair_part)]
            case RecordType.PAIR:
                source_parts = self.job.lineage.find_input_parts(self, part)
            case RecordType.OUTPUT:
                source_parts = self.job.lineage.find_group_parts(self, part)
        return [(self.sources[0], source_part) for source_part in source_parts]

    def format_parts(self, parts: Collection[Part]) -> str:
        """Return the key, a tab and `parts` of the value, with the number of the omitted parts."""
        value = self._select_parts(parts)
        if self.type is RecordType.OUTPUT:
            text = self.job.format_line(self.key, value)
        else:
            text = f"{format_value(self.key)}\t{format_value(value)}"
        omitted_count = len(self.list_parts()) - len(parts)
        return f"{text} and {omitted_count:,} more" if omitted_count else text

    def explain_parts(self, parts: Collection[Part]) -> list[str]:
        return [] if self.type is RecordType.LOG else list(self.job.lineage.explain_record(self, parts))

    def _select_parts(self, parts: Collection[Part]) -> Any:
        if self.type is RecordType.GROUP:
            parts_by_index = defaultdict(list)
            for index, part in parts:
                parts_by_index[index].append(part)
            return [self.sources[index]._select_parts(parts_by_index[index]) for index in sorted(parts_by_index)]
        selected = set(parts)
        if isinstance(self.value, dict):
            return {key: element for key, element in self.value.items() if key in selected}
        if isinstance(self.value, list):
            return [element for index, element in enumerate(self.value) if index in selected]
        return self.value


@dataclass(frozen=True)
class Trace:
    """The records of each phase of one job. A map-only job has no groups or outputs: its pairs are its output."""

    job: Job
    inputs: list[Record]
    pairs: list[Record]
    groups: list[Record]
    outputs: list[Record]

    @property
    def phases(self) -> tuple[list[Record], ...]:
        return self.inputs, self.pairs, self.groups, self.outputs

    def filter_by_id(self, key_id: str) -> Trace:
        """Return the lineage of the records with `key_id` in their key: of pairs, else of outputs, else of inputs."""
        pairs = {record for record in self.pairs if record.has_key_id(key_id)}
        outputs = {record for record in self.outputs if record.has_key_id(key_id)}
        if pairs:
            inputs = _collect_sources(pairs)
            groups = _collect_derived(pairs)
            outputs = _collect_derived(groups)
        elif outputs:
            groups = _collect_sources(outputs)
            pairs = _collect_sources(groups)
            inputs = _collect_sources(pairs)
        else:
            inputs = {record for record in self.inputs if record.has_key_id(key_id)}
            pairs = _collect_derived(inputs).intersection(self.pairs)  # another job may read the same inputs
            groups = _collect_derived(pairs)
            outputs = _collect_derived(groups)
        lineage = inputs | pairs | groups | outputs
        return Trace(self.job, *([record for record in phase if record in lineage] for phase in self.phases))


def _collect_sources(records: Iterable[Record]) -> set[Record]:
    return {source for record in records for source in record.sources}


def _collect_derived(records: Iterable[Record]) -> set[Record]:
    return {derived for record in records for derived in record.derived_records}


def select_required_jobs(number: int, jobs: Sequence[Job]) -> list[Job]:
    """Return job `number`, after the jobs that it depends on."""
    required_numbers = {number}
    for job in reversed(jobs):
        if job.number in required_numbers:
            required_numbers.update(job.input_numbers)
    return [job for job in jobs if job.number in required_numbers]


def trace_jobs(log: Iterable[tuple[Any, Any]], jobs: Sequence[Job], max_records: int = MAX_RECORDS) -> Iterator[Trace]:
    """Run `jobs` in order on the (key, value) pairs of `log`. Raises `RecordLimitError` past `max_records`."""
    record_count = 0

    def create_record(job: Job, record_type: RecordType, key: Any, value: Any, sources: Sequence[Record]) -> Record:
        nonlocal record_count
        record_count += 1
        if record_count > max_records:
            raise RecordLimitError(f"The trace exceeds max_records={max_records}.")
        record = Record(job, record_type, key, value, sources)
        for source in sources:
            source.derived_records.append(record)
        return record

    outputs_by_number = {LOG_INPUT: [create_record(jobs[0], RecordType.LOG, key, value, ()) for key, value in log]}
    for job in jobs:
        inputs = [record for number in job.input_numbers for record in outputs_by_number[number]]
        pairs = [
            create_record(job, RecordType.PAIR, key, value, (record,))
            for record in inputs
            for key, value in job.mapper(record.key, record.value)
        ]
        if job.reducer is None:
            outputs_by_number[job.number] = pairs
            yield Trace(job, inputs, pairs, [], [])
            continue
        pairs_by_key = defaultdict(list)
        for pair in pairs:
            pairs_by_key[pair.key].append(pair)
        groups = [
            create_record(job, RecordType.GROUP, key, [pair.value for pair in pairs_by_key[key]], pairs_by_key[key])
            for key in sorted(pairs_by_key, key=format_value)
        ]
        outputs = [
            create_record(job, RecordType.OUTPUT, key, value, (group,))
            for group in groups
            for key, value in job.reducer(group.key, list(group.value))
        ]
        outputs_by_number[job.number] = outputs
        yield Trace(job, inputs, pairs, groups, outputs)


def format_value(value: Any) -> str:
    """Format a key or value for display: ids without quotes, and integer values without a decimal point."""
    match value:
        case None:
            return "-"
        case float():
            return model.format_number(value)
        case model.OrderKey():
            return f"order {value.id}"
        case tuple() if hasattr(value, "_fields"):
            return f"({', '.join(_format_fields(value))})"
        case tuple():
            return f"({', '.join(map(_format_element, value))})"
        case list():
            return f"[{', '.join(map(_format_element, value))}]"
        case Mapping():
            entries = (f"{_format_element(key)}: {_format_element(element)}" for key, element in value.items())
            return "{" + ", ".join(entries) + "}"
    return str(value)


def _format_element(value: Any) -> str:
    """Format a member of a collection, quoting a string that is empty or contains a comma."""
    if isinstance(value, str) and (not value or "," in value):
        return f'"{value}"'
    return format_value(value)


def _format_fields(record: Any) -> Iterator[str]:
    """Yield `name=value` for the fields of a named tuple, except empty ones, such as ages without timestamps."""
    for name, value in record._asdict().items():
        is_empty = not any(value) if isinstance(value, list) else not value and name in record._field_defaults
        if value is not None and not is_empty:
            yield f"{name}={_format_element(value)}"
