"""Files to tensors. The data modules load on first use, so reading a file does not import Lightning."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.discovery import subclasses_in

if TYPE_CHECKING:
    from datamodules.base import DataSource


@cache
def all_sources() -> "dict[str, type[DataSource]]":
    """Every `--data` by its short name, from each subfolder's `sources.py`. Stored runs can name no other."""
    from datamodules.base import DataSource

    files = sorted(Path(__file__).parent.glob("*/sources.py"))
    return subclasses_in((f"{__name__}.{file.parent.name}.sources" for file in files), DataSource)


def __getattr__(name: str) -> Any:
    if not name[0].isupper() or name not in all_sources():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return all_sources()[name]
