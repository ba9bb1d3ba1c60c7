"""Answers imports of torchvision with `pictures`.

Without torchvision, transformers has no video processors, and its other ones give other pixels.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_NAME = "torchvision"
_VERSION = "0.27.0"  # the first that resizes with Lanczos, which transformers checks
_PARTS = ("transforms", "v2", "functional", "io")


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        root = sys.modules.get(_NAME)
        is_ours = getattr(root, "__loader__", None) is self
        if name == _NAME or (is_ours and name.startswith(f"{_NAME}.")):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__version__=_VERSION, __getattr__=partial(_look_up, module.__name__))


_FINDER: Any = _Finder()


def stand_in(*, always: bool = False) -> None:
    """Unless `always`, an installed torchvision comes first. Call it before transformers loads."""
    sys.meta_path.insert(0 if always else len(sys.meta_path), _FINDER)


def _look_up(module: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if name in _PARTS:
        return import_module(f"{module}.{name}")
    from dynamo_mm.models.stand_in import pictures

    if getattr(getattr(pictures, name, None), "__module__", None) == pictures.__name__:
        return getattr(pictures, name)
    if not PathFinder.find_spec(_NAME):
        raise AttributeError(f"{module}.{name} needs torchvision: pip install torchvision")
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _FINDER]
    for path, loaded in list(sys.modules.items()):
        if path.startswith(_NAME) and getattr(loaded, "__loader__", None) is _FINDER:
            del sys.modules[path]
    return getattr(import_module(module), name)
