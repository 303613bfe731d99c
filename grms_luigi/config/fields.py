"""How a setting is declared. Each layer declares its own group, and `config.settings` combines the groups."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from enum import Enum, auto
from functools import cache
from typing import Any, Self

from grms_luigi.errors import SettingError

type SettingParser = Callable[[str], Any]  # raises a ValueError whose message describes the expected value

TRUE_WORDS = ("true", "yes", "on", "1")
FALSE_WORDS = ("false", "no", "off", "0")


class SettingEffect(Enum):
    READING = auto()  # how the log is parsed into interactions
    FILTER = auto()  # which interactions, users and items take part
    RANKING = auto()  # which of the eligible items are listed; it removes no user and no item
    RESOURCE = auto()  # where and how jobs run; it changes no result
    PUBLISHING = auto()  # where the result goes, and when it may


class SettingComparison(Enum):
    """How the publishing guards compare a setting between two runs, to see whether it explains a smaller result."""

    VALUE = auto()
    IGNORED = auto()  # no change of it is a reason to publish less
    PRESENCE = auto()  # it names an input, and a renamed file is still the same input
    QUERY = auto()  # it is SQL, and a query with another date in it is still the same input


@dataclass(frozen=True)
class SettingDefinition:
    name: str
    default: Any
    parser: SettingParser
    description: str
    effect: SettingEffect
    secret: bool
    comparison: SettingComparison


def define_setting(
    default: Any,
    parser: SettingParser,
    description: str,
    *,
    effect: SettingEffect,
    secret: bool = False,
    comparison: SettingComparison = SettingComparison.VALUE,
) -> Any:
    """Return a dataclass field for a `SettingGroup`. No error message quotes the value of a `secret` setting."""
    metadata = dict(parser=parser, description=description, effect=effect, secret=secret, comparison=comparison)  # noqa: C408
    return field(default=default, metadata=metadata)


def build_number_parser(number_type: type, minimum: float, maximum: float = math.inf) -> SettingParser:
    noun = "an integer" if number_type is int else "a number"
    bounds = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"

    def parse_number(text: str) -> Any:
        with suppress(ValueError):
            value = number_type(text)
            if minimum <= value <= maximum and math.isfinite(value):
                return value
        raise ValueError(f"{noun} {bounds}")

    return parse_number


def build_choice_parser(*choices: str) -> SettingParser:
    def parse_choice(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse_choice


def build_optional_parser(parser: SettingParser) -> SettingParser:
    """Return a parser that also accepts "off" and "none", as None."""
    return lambda text: None if text.lower() in ("off", "none") else parser(text)


def parse_boolean(text: str) -> bool:
    return build_choice_parser(*TRUE_WORDS, *FALSE_WORDS)(text) in TRUE_WORDS


parse_days = build_optional_parser(build_number_parser(float, 0.001))


def format_setting_name(name: str) -> str:
    return name.replace("_", "-")


def build_unknown_setting_error(name: str, known_names: Iterable[str], location: str = "") -> SettingError:
    close_matches = get_close_matches(name.lower(), known_names, n=1)
    hint = f" Did you mean {format_setting_name(close_matches[0])}?" if close_matches else ""
    return SettingError(f"There is no setting named {format_setting_name(name)}{location}.{hint}")


@dataclass(frozen=True)
class SettingGroup:
    """Each field of a subclass, made by `define_setting`, is a flag, a Luigi parameter and a key of `[grms]`."""

    @classmethod
    @cache
    def get_definitions(cls) -> Mapping[str, SettingDefinition]:
        return {
            setting.name: SettingDefinition(setting.name, setting.default, **setting.metadata)
            for setting in fields(cls)
        }

    @classmethod
    def get_names(cls, *effects: SettingEffect) -> tuple[str, ...]:
        """Return the names of the settings that have one of `effects`, in field order."""
        return tuple(name for name, definition in cls.get_definitions().items() if definition.effect in effects)

    @classmethod
    def parse_value(cls, name: str, value: object) -> Any:
        """Validate and convert one setting's `value`. An empty value means the default."""
        definition = cls.get_definitions().get(name)
        if definition is None:
            raise build_unknown_setting_error(name, cls.get_definitions())
        text = "" if value is None else str(value).strip()
        if not text:
            return definition.default
        try:
            return definition.parser(text)
        except ValueError as expected:
            assignment = format_setting_name(name) + ("" if definition.secret else f"={text!r}")
            raise SettingError(f"The setting {assignment} is invalid: it must be {expected}.") from None

    @classmethod
    def parse(cls, **values: object) -> Self:
        """Build validated settings from text or Python values."""
        return cls(**{name: cls.parse_value(name, value) for name, value in values.items()})

    def get_values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def extract_group[GroupT: SettingGroup](self, group: type[GroupT]) -> GroupT:
        return group(**self.get_values(*group.get_definitions()))

    def get_overrides(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        definitions = self.get_definitions()
        values = self.get_values(*definitions)
        return {name: value for name, value in values.items() if value != definitions[name].default}
