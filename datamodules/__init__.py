"""Files to tensors. The data modules load on first use, so reading a file does not import Lightning."""

from importlib import import_module
from typing import Any

_HOMES = {
    "SimulatedCloud": "flows.sources",
    "CVD": "flows.sources",
    "CICIDS2017": "flows.sources",
    "UNSWNB15": "flows.sources",
    "Flows": "flows.sources",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
