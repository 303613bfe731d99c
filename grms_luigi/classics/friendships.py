"""The input formats of `common-friends`.

A header needs no special case: `source,target` is one more friendship, and it is common to nobody.
"""

import io
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import chain, filterfalse

from grms_luigi.classics.text_input import MAX_QUOTED_LENGTH, build_line_error
from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats.compression import open_decompressed
from grms_luigi.ingestion.formats.segments import FileLocation

FORMAT_JOBCONF = "grms.friends.form"  # tells every mapper the format of the whole input


class FriendsFormat(StrEnum):
    LISTS = "lists"
    TAB_LISTS = "tab-lists"
    SPACED_LISTS = "spaced-lists"
    EDGES = "edges"


_NAME = r'[^:,;"\t]+'
_TAB_LIST = re.compile(rf'({_NAME})(?:\t([^:"]*))?')
_LIST_SYNTAX = {  # the line pattern, the separator between friends, and the description for an error message
    FriendsFormat.LISTS: (re.compile(rf'({_NAME}):([^:"\t]*)'), "[,;]", "person:friend,friend,..."),
    FriendsFormat.TAB_LISTS: (_TAB_LIST, "[,;\t]", "person TAB friend,friend,..."),
    FriendsFormat.SPACED_LISTS: (_TAB_LIST, r"\s", "person TAB friend friend ..."),
}
_DELIMITED_EDGE = re.compile(rf'"?((?! ){_NAME})"? *[,;\t] *"?((?! ){_NAME})"?[,;]*')
_SPACED_EDGE = re.compile(r'([^:,;"\s]+) +([^:,;"\s]+)(?: \{.*\})?')  # NetworkX appends an edge's attributes


def _is_comment_or_empty(line: str) -> bool:
    return line.startswith(("#", "%")) or not line.strip(",; \t")


def _read_data_lines(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        with open_decompressed(FileLocation.from_path(path)) as stream:
            lines = (line.replace("\ufeff", "").strip() for line in io.TextIOWrapper(stream, "utf-8", "replace"))
            yield from filterfalse(_is_comment_or_empty, lines)


def detect_format(paths: Iterable[str]) -> FriendsFormat:
    """Return the format of the files. `A TAB B` is an edge, unless another line lists several friends or none."""
    lines = _read_data_lines(paths)
    first_line = next(lines, None)
    if first_line is None or ":" in first_line.partition(" {")[0]:
        return FriendsFormat.LISTS
    if "\t" not in first_line and re.search("[,; ]", first_line):
        return FriendsFormat.EDGES

    friend_counts = set[int]()
    people = set[str]()
    spaced_words = set[str]()
    has_repeated_person = False
    for line in chain([first_line], lines):
        person, *friends = line.split("\t")
        if friends and re.search("[,;]", line):
            return FriendsFormat.TAB_LISTS
        if friends and " " in friends[0].strip():
            spaced_words.update(friends[0].split())
        has_repeated_person |= person in people
        friend_counts.add(len(friends))
        people.add(person)

    # A space separates friends, unless it is part of a name of several words.
    are_words_people = not spaced_words.isdisjoint(people) or "".join(spaced_words).isdigit()
    if are_words_people and not any(" " in person for person in people):
        return FriendsFormat.SPACED_LISTS
    if len(friend_counts) == 1 and max(friend_counts) > 1 and has_repeated_person:
        example = first_line[:MAX_QUOTED_LENGTH]
        raise InputError(f"Lines like {example!r} look like edges with a weight or time. Keep only two columns.")
    if friend_counts == {0}:
        return FriendsFormat.LISTS
    return FriendsFormat.EDGES if friend_counts == {1} else FriendsFormat.TAB_LISTS


def _parse_edges(path: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    for line in filterfalse(_is_comment_or_empty, lines):
        match = _DELIMITED_EDGE.fullmatch(line) or _SPACED_EDGE.fullmatch(line)
        if not match:
            raise build_line_error(path, line, "person friend")
        person, friend = match[1].strip(), match[2].strip()
        if person != friend:
            yield person, friend
            yield friend, person


def _parse_lists(path: str, lines: Iterable[str], input_format: FriendsFormat) -> Iterator[tuple[str, str]]:
    line_pattern, separator, description = _LIST_SYNTAX[input_format]
    for line in lines:
        match = line_pattern.fullmatch(line)
        if _is_comment_or_empty(line) and not (match and input_format == FriendsFormat.LISTS):  # `#1:A,B` is a list
            continue
        if not match:
            raise build_line_error(path, line, description)
        person = match[1].strip()
        friends = map(str.strip, re.split(separator, match[2] or ""))
        yield from ((person, friend) for friend in friends if friend)


def parse_friendships(path: str, text: str, input_format: FriendsFormat) -> Iterator[tuple[str, str]]:
    """Yield `(person, friend)` for each friend that a person lists. An edge counts in both directions."""
    lines = filter(None, map(str.strip, text.split("\n")))
    if input_format == FriendsFormat.EDGES:
        return _parse_edges(path, lines)
    return _parse_lists(path, lines, input_format)
