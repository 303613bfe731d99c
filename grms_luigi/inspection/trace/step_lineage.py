"""For each of the seven steps: which parts of its sources contribute to a record, and by what arithmetic."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import override

from grms_luigi import model
from grms_luigi.inspection.trace.tracer import Lineage, Part, Record, RecordType, format_value


def _format_derivation(name: str, number: float) -> Iterator[str]:
    if isinstance(number, model.DerivedNumber):
        yield f"{name}: {model.format_number(number)} = {number.derivation}"


@dataclass
class StepLineage(Lineage):
    side: model.SideData

    def describe_values(self) -> str:
        """Return the sentences that define the step's numbers under the run's settings, if they need any."""
        return ""

    @property
    def score_unit(self) -> str:
        return "Scores are in millionths." if self.side.similarity.uses_forecast else ""


class BasketLineage(StepLineage):
    @override
    def describe_values(self) -> str:
        sentences = []
        if self.side.catalogue.ingestion_statistics.has_timestamps:
            sentences.append("An age is in seconds before the end of the log.")
        if self.side.max_basket:
            sentences.append(f"A basket of more than max-basket={self.side.max_basket} items is dropped.")
        return " ".join(sentences)

    @override
    def find_group_parts(self, output: Record, part: Part) -> list[Part]:
        is_browsed = bool(output.value[part].browse_weight)  # a purchase supersedes the browsing of its item
        return [
            (index, None)
            for index, row in enumerate(output.sources[0].value)
            if row.item == part
            and bool(row.browse_weight) == is_browsed
            and (not isinstance(output.key, model.OrderKey) or row.order == output.key.id)
        ]

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is RecordType.OUTPUT:
            for item in parts:
                entry = record.value[item]
                if not entry.count:  # the line lists only what the user kept
                    yield f"{item}: {'browsed' if entry.browse_weight else 'returned'} {format_value(entry)}"


class CooccurrenceLineage(StepLineage):
    @override
    def describe_values(self) -> str:
        similarity = self.side.similarity
        sentences = []
        if similarity.gamma:
            sentences.append(f"Here it is a sum of weights: a basket of s items adds s^-{similarity.gamma:g}, not 1.")
        if similarity.min_support > 1:
            sentences.append(f"A pair in fewer than min-support={similarity.min_support} baskets is dropped.")
        return " ".join(sentences)

    @override
    def find_input_parts(self, pair: Record, part: Part) -> list[Part]:
        return list(dict.fromkeys(pair.key))

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is RecordType.PAIR and (gamma := self.side.similarity.gamma):
            item_count = sum(entry.count > 0 for entry in record.sources[0].value.values())
            yield f"basket weight = {item_count} (items) ^ -{gamma:g}"


class MatrixLineage(StepLineage):
    @override
    def describe_values(self) -> str:
        similarity = self.side.similarity
        sentences = []
        if similarity.is_regression:
            sentences.append(
                "A reducer predicts its item from the others, and writes one entry of each of their rows. The ridge "
                "weight is the part of a co-occurrence that the other items do not explain, shrunk towards 0. The "
                "terms have no unit."
            )
        elif similarity.name != "count":
            sentences.append("Of n baskets, a hold the row's item and b the other. c is their value from step 2.")
        if similarity.max_neighbours:
            sentences.append(f"A reducer keeps at most neighbours={similarity.max_neighbours} other items.")
        return " ".join(sentences)

    @override
    def find_group_parts(self, output: Record, part: Part) -> list[Part]:
        [group] = output.sources
        other_item = part if output.key == group.key else output.key  # a regression writes a column
        return [(index, None) for index, (item, _) in enumerate(group.value) if item == other_item]

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is RecordType.OUTPUT:
            for item in filter(record.value.__contains__, parts):  # a row may be empty
                yield from _format_derivation(item, record.value[item])


class VectorLineage(StepLineage):
    @override
    def describe_values(self) -> str:
        if not self.side.similarity.uses_forecast:
            return ""
        return "Weights and self scores are in millionths. A user's weights add up to a million, and fees have none."

    @override
    def find_input_parts(self, pair: Record, part: Part) -> list[Part]:
        return [pair.key]

    @override
    def find_group_parts(self, output: Record, part: Part) -> list[Part]:
        return [(output.sources[0].value.index(output.value[part]), None)]

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is RecordType.PAIR:
            if record.value.weight != 1:
                yield from _format_derivation("weight", record.value.weight)
            yield from _format_derivation("self score", record.value.self_score)


class PartialScoreLineage(StepLineage):
    @override
    def describe_values(self) -> str:
        return self.score_unit

    @override
    def find_group_parts(self, output: Record, part: Part) -> list[Part]:
        user, target_item = output.key
        is_self_score = isinstance(output.value, model.DerivedNumber)  # a product is a plain number
        parts: list[Part] = []
        for index, value in enumerate(output.sources[0].value):
            if isinstance(value, list):
                parts += [(index, buyer_index) for buyer_index, buyer in enumerate(value) if buyer.user == user]
            elif target_item in value and not is_self_score:
                parts.insert(0, (index, target_item))
        return parts

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is not RecordType.OUTPUT:
            return
        if isinstance(record.value, model.DerivedNumber):
            yield "the self score from step 4"
            return
        [group] = record.sources
        similarity, buyer = (group.value[index][part] for index, part in self.find_group_parts(record, None))
        yield f"{format_value(buyer.weight)} (weight of {group.key}) × {format_value(similarity)} (similarity)"


class ScoreLineage(StepLineage):
    @override
    def describe_values(self) -> str:
        return self.score_unit

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is RecordType.OUTPUT:
            yield from _format_derivation("score", record.value)


@dataclass
class ListLineage(StepLineage):
    _reasons_by_user: dict[str, dict[str, str]] = field(default_factory=dict)

    @override
    def describe_values(self) -> str:
        if not self.side.reranker:
            return self.score_unit
        return f"{self.score_unit} The reranker's factor has no unit, and comes from a model fitted on past lists."

    @override
    def find_group_parts(self, output: Record, part: Part) -> list[Part]:
        [group] = output.sources
        item = self.side.get_item(output.value[0])
        if item in self._find_omission_reasons(group):  # a pin or a launch
            return []
        return [(index, None) for index, value in enumerate(group.value) if _get_scored_item(value) == item]

    @override
    def explain_record(self, record: Record, parts: Collection[Part]) -> Iterator[str]:
        if record.type is RecordType.OUTPUT:
            product, score = record.value
            yield from _format_derivation("score", score)
            if (item := self.side.get_item(product)) != product:
                yield f"{product} is a variant of {item}"
        elif record.type is RecordType.GROUP:
            reasons = self._find_omission_reasons(record)
            for scored_item in (_get_scored_item(record.value[index]) for index, _ in parts):
                if scored_item in reasons:
                    yield f"{scored_item}: {reasons[scored_item]}"

    def _find_omission_reasons(self, group: Record) -> dict[str, str]:
        if group.key not in self._reasons_by_user:
            basket = next(value for value in group.value if isinstance(value, dict))
            scores = dict(filter(_get_scored_item, group.value))
            self._reasons_by_user[group.key] = self.side.build_list(group.key, basket, scores).omission_reasons
        return self._reasons_by_user[group.key]


def _get_scored_item(value: object) -> str | None:
    """Return the item of a value in step 7's group, or None if the value is the user's basket."""
    return value[0] if isinstance(value, tuple) else None


LINEAGE_CLASSES: dict[int, type[StepLineage]] = {
    1: BasketLineage,
    2: CooccurrenceLineage,
    3: MatrixLineage,
    4: VectorLineage,
    5: PartialScoreLineage,
    6: ScoreLineage,
    7: ListLineage,
}
