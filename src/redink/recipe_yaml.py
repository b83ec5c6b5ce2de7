"""YAML as recipes and overrides are read: bounded, and with no value changed by the habits of YAML 1.1."""

import re
from copy import deepcopy
from functools import lru_cache
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_DEPTH = 100
LIMIT = f"A recipe may have 1 MB and {MAX_DEPTH} levels of nesting, with its aliases written out"

_TEXT = "tag:yaml.org,2002:str"
_SOURCE = r"(data|eval\.data|eval\.test)"
# Keys whose values are names, in which 1.10 is not 1.1, nor `no` false.
_NAMES = re.compile(rf"model|out|extends|prompt\.stop|{_SOURCE}(\.source|\.subset|\.where\..+)?")


class OverLimit(yaml.YAMLError):
    """The text is longer or deeper than LIMIT allows."""


def load_yaml(content: str, key: str = "") -> Any:
    """The value of the dotted `key`, or a whole recipe. Raises yaml.YAMLError."""
    return deepcopy(_parsed(content, key))


@lru_cache(maxsize=32)  # a command reads a run's recipe several times
def _parsed(content: str, key: str) -> Any:
    _check_limit(content, depth=key.count("."))
    loader = _Loader(content)
    node = loader.get_single_node()
    if node is None:
        return None
    loader.keep_names(node, key)
    return loader.construct_document(node)


def _check_limit(content: str, depth: int) -> None:
    """By the parser's events, which take neither recursion nor the memory of what aliases stand for."""
    size = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # the size and the depth of each anchor's value
    unfinished: list[tuple[str | None, int]] = []  # each collection's anchor, and the size before it
    deepest = [0]  # within each of those so far, after that of the whole
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, size))
            anchored[event.anchor] = MAX_BYTES, MAX_DEPTH  # inside itself, it never ends
            deepest.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), levels = unfinished.pop(), deepest.pop() + 1
            anchored[anchor] = size - before, levels
            deepest[-1] = max(deepest[-1], levels)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 1, 0
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            added, levels = anchored.get(event.anchor, (0, 0))
            size, deepest[-1] = size + added, max(deepest[-1], levels)
        if size > MAX_BYTES or depth + len(unfinished) + deepest[-1] > MAX_DEPTH:
            raise OverLimit(LIMIT)


class _Loader(yaml.SafeLoader):
    def keep_names(self, node: yaml.Node, key: str) -> None:
        if isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                inner = name.value if isinstance(name, yaml.ScalarNode) else "?"
                self.keep_names(value, f"{key}.{inner}" if key else inner)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.keep_names(item, key)
        elif _NAMES.fullmatch(key):
            value = self.construct_object(node)
            if value is not None and str(value).lower() != node.value.lower():
                node.tag = _TEXT
                del self.constructed_objects[node]

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):  # as PyYAML's conversions do
            kind = node.tag.rpartition(":")[2].replace("timestamp", "date")
            problem = f"this looks like a value of type {kind}, but is none. If it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a key written twice, of which plain YAML silently keeps the last."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _date(loader: _Loader, node: yaml.ScalarNode) -> str:
    """No key takes a date, though a folder may be named after one. An impossible one is a slip."""
    loader.construct_yaml_timestamp(node)
    return str(node.value)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as 8 and 12:30 as 750. As text, the first still fits a key that takes a number."""
    return str(node.value) if re.match(r"[-+]?0[\d_]|.*:", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _date)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


class Dumper(yaml.SafeDumper):
    """Quotes the text "1e5", which a recipe would read as a number."""


for _kind in (_Loader, Dumper):  # YAML 1.1 reads 3e-4 and 1.5e3 as text
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
    )
