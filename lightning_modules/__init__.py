"""The methods, found in `methods/` on first use."""

import pkgutil
from functools import cache
from typing import TYPE_CHECKING, Any

from datamodules.discovery import subclasses_in

if TYPE_CHECKING:
    from lightning_modules.method import Method


@cache
def all_methods() -> "dict[str, type[Method]]":
    """Every method by its short name. These are the only model classes that a stored run can name."""
    from lightning_modules import method, methods

    files = pkgutil.walk_packages(methods.__path__, f"{methods.__name__}.")
    return subclasses_in((file.name for file in files), method.Method)


def __getattr__(name: str) -> Any:
    if not name[0].isupper() or name not in all_methods():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return all_methods()[name]
