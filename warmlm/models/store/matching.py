"""Finds the name that somebody meant, among the names that exist. Importing this module is cheap."""

import difflib
from collections.abc import Callable, Iterable

from warmlm.errors import StartupError
from warmlm.models.store.names import OLLAMA_PREFIX, canonical_name

_NEAREST = 5
_LONGEST_COMPARED = 200  # characters


class UnknownModel(StartupError):
    """A name stands for no model, or for several. It is not certain if the network could not be asked."""

    def __init__(self, message: str, *, is_certain: bool = True) -> None:
        super().__init__(message)
        self.is_certain = is_certain


def _folded(name: str) -> str:
    return canonical_name(name.strip().casefold()).removeprefix(OLLAMA_PREFIX).removesuffix(".gguf")


def _without_owner(name: str) -> str:
    return _folded(name).rpartition("/")[2]


def _without_tag(name: str) -> str:
    """A repository's tag names a file. Ollama's tag names a model, so llama3.2 is not llama3.2:1b."""
    return _folded(name).partition(":")[0] if "/" in name else _folded(name)


# How a typed name and an existing one are compared, the strictest first.
_COMPARISONS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (canonical_name, canonical_name),
    (_folded, _folded),
    (_folded, _without_owner),
    (_folded, _without_tag),
    (_folded, lambda name: _without_tag(name).rpartition("/")[2]),
)


def meanings(typed: str, names: Iterable[str]) -> list[str]:
    """Return the names that `typed` may stand for. It may differ in case, and leave out an owner, a tag or `.gguf`."""
    known = list(dict.fromkeys(names))
    for typed_form, known_form in _COMPARISONS:
        wanted = typed_form(typed)
        matches = [name for name in known if known_form(name) == wanted]
        if matches:
            return matches
    return []


def match_name(typed: str | None, names: Iterable[str]) -> str | None:
    """Return the name that `typed` stands for, if it has exactly one meaning."""
    matches = meanings(typed, names) if typed else []
    return matches[0] if len(matches) == 1 else None


def same_but_for_case(typed: str, name: str) -> bool:
    return _folded(typed) == _folded(name)


def only_meaning(typed: str, names: Iterable[str]) -> str | None:
    """Return the name that `typed` stands for, if there is one. Raise `UnknownModel` if there are several."""
    matches = meanings(typed, names)
    if len(matches) > 1:
        raise UnknownModel(f"{typed} is ambiguous; say {' or '.join(matches)}.")
    return matches[0] if matches else None


def with_nearest(error: UnknownModel, typed: str, names: Iterable[str]) -> UnknownModel:
    """Return the error, with the names that may have been meant."""
    nearest = nearest_names(typed, [name for name in names if name != canonical_name(typed)])
    return UnknownModel(f"{error} Did you mean {' or '.join(nearest)}?") if nearest else error


def nearest_names(typed: str, names: Iterable[str]) -> list[str]:
    """Return the names to suggest for one that is ambiguous or unknown, the likeliest first."""
    known = list(dict.fromkeys(names))
    wanted = _without_owner(typed[:_LONGEST_COMPARED])

    def likeness(name: str) -> float:
        own = _without_owner(name)
        return difflib.SequenceMatcher(None, wanted, own).ratio() + (bool(wanted) and wanted in own)

    alike = sorted((name for name in known if likeness(name) >= 0.6), key=likeness, reverse=True)
    return meanings(typed, known) or alike[:_NEAREST]
