"""Describes a coding agent, the model that it is pointed at, and the settings that point it there."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from warmlm.errors import StartupError

_LONGEST_REPLY = 16_384


@dataclass(frozen=True)
class Target:
    url: str  # without /v1
    model: str
    context: int
    capabilities: Sequence[str]
    cache_root: Path

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, so their usual 32,000 would leave a small model nothing."""
        return min(self.context // 4, _LONGEST_REPLY)

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if "vision" in self.capabilities else ["text"]

    def file_with(self, content: Mapping[str, object]) -> str:
        """Write JSON into warmlm's own cache folder, for a client that takes a setting only as a file."""
        data = json.dumps(content, indent=2).encode()
        path = self.cache_root.absolute() / "launch" / f"{hashlib.sha256(data).hexdigest()[:16]}.json"
        partial = path.with_suffix(f".{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)  # another launch may be reading it
        except OSError as error:
            raise StartupError(f"can't write {path}: {error.strerror}; pick another --cache-dir.") from None
        return str(path)


@dataclass(frozen=True)
class Setup:
    arguments: Sequence[str]
    environment: Mapping[str, str]
    key_variables: Sequence[str]  # set to the server's key, which must not be in a file or a command line


@dataclass(frozen=True)
class Agent:
    program: str
    install: str
    first_request: int  # in tokens, in an empty project
    least_context: int  # that leaves room for real work
    set_up: Callable[[Target], Setup]

    def context_warning(self, target: Target) -> str | None:
        if target.context >= self.least_context:
            return None
        room = "can't hold" if target.context <= self.first_request else "leaves little room after"
        return (
            f"the context of {target.model}, {target.context} tokens, {room} {self.program}'s first request of about "
            f"{self.first_request}; use a model with a context of {self.least_context} or more."
        )
