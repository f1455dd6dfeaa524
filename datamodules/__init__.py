"""Files to tensors. The data modules load on first use, so reading a file does not import Lightning."""

import inspect
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datamodules.base import DataSource


@cache
def all_sources() -> "dict[str, type[DataSource]]":
    """Every `--data` by its short name, from each subfolder's `sources.py`. Stored runs can name no other."""
    from datamodules.base import DataSource

    files = sorted(Path(__file__).parent.glob("*/sources.py"))
    return {
        name: value
        for module in (import_module(f"{__name__}.{file.parent.name}.sources") for file in files)
        for name, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, DataSource)
        and value.__module__ == module.__name__
        and not inspect.isabstract(value)
    }


def __getattr__(name: str) -> Any:
    if not name[0].isupper() or name not in all_sources():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return all_sources()[name]
