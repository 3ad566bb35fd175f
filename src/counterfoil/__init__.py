"""A runtime for LangGraph agents that do things which cannot be taken back."""

import ast
import logging
import pkgutil
from importlib import import_module

# Names load on first use, because importing LangGraph takes longer than `--help` may. Type checkers read the same stub.
_STUB = ast.parse(pkgutil.get_data(__name__, "__init__.pyi"))
_MODULES = {alias.name: line.module for line in _STUB.body for alias in line.names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'counterfoil' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


logging.getLogger("counterfoil").addHandler(logging.NullHandler())
