"""JSON data that cannot be changed. It is still a dict or a list, so it compares, dumps and validates as one."""

from typing import Any, NoReturn


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A policy cannot be changed, since runs share it. Make a copy with dict(...) or list(...).")


class Section(dict[str, Any]):
    """A mapping whose keys can also be read as attributes, unless `dict` has one of that name."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__({key: frozen(value) for key, value in data.items()})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The policy has no {name!r} here. It has: {', '.join(self) or 'nothing'}.")
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Section, (dict(self),)

    __setitem__ = __delitem__ = __setattr__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


class Items(list[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (list(self),)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse


def frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return Section(value)
    return Items(map(frozen, value)) if isinstance(value, list) else value
