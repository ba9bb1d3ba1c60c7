"""Keeps torch's compiler and transformers' models out of a frontend, which runs neither.

transformers and torchvision spend seconds on importing them, for a few names that we never reach.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from dynamo_mm.models.stand_in.finder import stand_in

_UNUSED_NAMES = {
    "transformers.activations": "ACT2FN",  # in the checks of configs
    "transformers.modeling_utils": "PreTrainedAudioTokenizerBase",
}


def import_processors() -> None:
    """Imports what tokenizers and media processors need. Later imports get the real modules."""
    stand_in(always=True)
    _list_models_once(import_module("transformers.utils.import_utils"))
    with _deferring():
        import_module("transformers.processing_utils")


def _list_models_once(utilities: Any) -> None:
    """transformers reads all its models' source twice, as it spells their folder in two ways."""
    read = utilities.create_import_structure_from_path
    folder = Path(utilities.__file__).parents[1] / "models"
    utilities.create_import_structure_from_path = lambda path: read(
        folder if path == str(folder / "__init__.py") else path
    )


class _Deferred(type):
    """Takes the place of a function, a class or a table, and imports it when it is used."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls._real()(*arguments, **keywords)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls._real())

    def __iter__(cls) -> Iterator[Any]:
        return iter(cls._real())

    def __len__(cls) -> int:
        return len(cls._real())

    def keys(cls) -> Any:
        return cls._real().keys()

    def _real(cls) -> Any:
        return getattr(import_module(cls.__module__), cls.__name__)


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        """Another version of a library may want more, and then gets the real module."""
        if name.startswith("__"):
            raise AttributeError(name)
        _remove_placeholders()
        return getattr(import_module(self.__name__), name)


@contextmanager
def _deferring() -> Iterator[None]:
    for path, name in _UNUSED_NAMES.items():
        placeholder = _Placeholder(path)
        setattr(placeholder, name, _Deferred(name, (), {"__module__": path}))
        sys.modules.setdefault(path, placeholder)
    # This decorator would import the compiler, to hide a function from it.
    compiler: Any = import_module("torch.compiler")
    disable, compiler.disable = compiler.disable, _leave_as_it_is
    try:
        yield
    finally:
        compiler.disable = disable
        _remove_placeholders()


def _leave_as_it_is(function: Any = None, *_: Any, **__: Any) -> Any:
    return function or _leave_as_it_is


def _remove_placeholders() -> None:
    for path in _UNUSED_NAMES:
        if isinstance(sys.modules.get(path), _Placeholder):
            del sys.modules[path]
