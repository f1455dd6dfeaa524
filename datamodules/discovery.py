"""Find classes by the files that they are in, so that a new one needs no list."""

import inspect
from collections.abc import Iterable
from importlib import import_module
from typing import Any


def subclasses_in(modules: Iterable[str], base: type) -> dict[str, Any]:
    """The concrete subclasses that these modules define, by name."""
    return {
        name: value
        for module in map(import_module, modules)
        for name, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, base) and value.__module__ == module.__name__ and not inspect.isabstract(value)
    }
