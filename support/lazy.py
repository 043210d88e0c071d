"""A mapping whose values are fetched when they are asked for, and never kept."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

Value = TypeVar("Value")


class LazyMapping(Mapping[str, Value]):
    def __init__(self, known_keys: Collection[str], fetch: Callable[[str], Value]) -> None:
        self.known_keys = known_keys
        self.fetch = fetch

    def __getitem__(self, key: str) -> Value:
        if key not in self.known_keys:
            raise KeyError(key)
        return self.fetch(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.known_keys)

    def __len__(self) -> int:
        return len(self.known_keys)
