"""The entries of a config.json, as one decoder layer sees them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

_REQUIRED: Any = object()
_TEXT_SECTIONS = ("thinker_config", "text_config")


def text_sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The config, then each section on the way to its text model's."""
    yield config
    for name in _TEXT_SECTIONS:
        if isinstance(config.get(name), dict):
            yield from text_sections(config[name])
            return


class ModelConfig:
    """The text model's entries. A name with dots reaches into a section of them."""

    def __init__(self, config: Mapping[str, Any], layer: int) -> None:
        *_, self._entries = text_sections(config)
        self.layer = layer
        by_layer = self._entries.get("per_layer_config")
        by_layer = by_layer if isinstance(by_layer, dict) else {}
        self._overridden = {
            name
            for key in by_layer
            if key.isdigit() and int(key) == layer
            for name in by_layer[key]
        }

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the entries that are present, null or not."""
        found = {}
        for name in names:
            if name in self._overridden:
                raise ValueError(f"config.json's per_layer_config sets {name}: it is not supported")
            *path, last = name.split(".")
            section: Any = self._entries
            for step in path:
                section = section.get(step) if isinstance(section, dict) else None
            if isinstance(section, dict) and last in section:
                found[name] = section[last]
        return found

    def require(self, name: str, allowed: Collection[Any]) -> None:
        """The entry, if present, has one of these values."""
        for value in self.given(name).values():
            if value not in tuple(allowed):
                choices = " or ".join(map(repr, allowed))
                raise ValueError(f"config.json's {name} must be {choices}, but is {value!r}")


class Key:
    """An entry of config.json under any of its names. Calling it with a ModelConfig reads it.

    `default` stands for an absent entry, and `null` for a null one. With `by_layer`, the entry
    may be a list with a value for each layer. With `choices`, the result is what that maps it to.
    """

    def __init__(
        self,
        *names: str,
        kind: type = int,
        default: Any = _REQUIRED,
        null: Any = _REQUIRED,
        by_layer: bool = False,
        choices: Mapping[Any, Any] | None = None,
    ) -> None:
        self.names, self.kind, self.default = names, kind, default
        # transformers reads a null flag as false, and gives a null number no meaning.
        self.null = False if kind is bool and null is _REQUIRED else null
        self.by_layer, self.choices = by_layer, choices

    def __call__(self, config: ModelConfig) -> Any:
        given = config.given(*self.names)
        values = {n: self._checked(n, v, config.layer) for n, v in given.items() if v is not None}
        if not values:
            value = self.null if given else self.default
            if value is _REQUIRED:
                raise ValueError(f"config.json has no value for {' or '.join(self.names)}")
            return value if self.choices is None else self.choices[value]
        (name, value), *others = values.items()
        if any(other != value for _, other in others):
            raise ValueError(f"config.json's entries must agree, but are {values}")
        if self.choices is None:
            return value
        config.require(name, self.choices)
        return self.choices[value]

    def _checked(self, name: str, value: Any, layer: int) -> Any:
        if self.by_layer and isinstance(value, list):
            if layer >= len(value):
                raise ValueError(f"config.json's {name} has no value for layer {layer}")
            value = value[layer]
        if type(value) is not self.kind and (type(value), self.kind) != (int, float):
            raise ValueError(f"config.json's {name} must be {self.kind.__name__}, but is {value!r}")
        return self.kind(value)
