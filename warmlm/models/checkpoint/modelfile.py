"""What an Ollama model states beside its weights: the lines of the Modelfile that it was made from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from warmlm.chat.messages import Message
from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.files import read_json, read_json_list, read_text

REPEAT_LAST_N = 64  # Ollama's default window for the penalties

# Ollama's names for the settings that generation_config.json has too.
_GENERATION_KEYS = {
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "stop": "stop_strings",
}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
LACKING = {"typical_p": 1, "tfs_z": 1, "mirostat": 0}  # each with the value that turns it off


@dataclass(frozen=True)
class Modelfile:
    """The defaults are those of a checkpoint that has no Modelfile."""

    template: str | None = None  # in Go's template language
    renderer: str = ""  # the name of a prompt format that is built into Ollama, and that replaces the template
    parser: str = ""  # the name of a reply parser that is built into Ollama
    system: str | None = None
    messages: tuple[Message, ...] = ()  # turns that come before every conversation
    generation: JsonObject = field(default_factory=dict)  # as generation_config.json would have them
    seed: int | None = None
    max_tokens: int | None = None
    context_length: int | None = None
    repeat_last_n: int = REPEAT_LAST_N


def read_modelfile(name: str, layers: Mapping[str, Path], config: JsonObject) -> Modelfile:
    """Read the layers of the model `name`, by their roles. Raise `StartupError` for what can't be honoured."""
    if "adapter" in layers:
        raise StartupError(f"Ollama's {name} has a GGUF adapter, which warmlm does not read.")
    for role in ("template", "prompt", "system", "params", "messages"):
        if role in layers and not layers[role].is_file():
            raise StartupError(f"Ollama's {name} lacks its {role} file; pull or create it again in Ollama.")
    parameters = read_json(layers["params"]) if "params" in layers else {}
    for key, off in LACKING.items():
        if parameters.get(key) not in (None, off):
            reason = "which warmlm lacks; create it again without that parameter"
            raise StartupError(f"Ollama's {name} sets {key}, {reason}.")

    def integer(key: str, default: int) -> int:
        value = parameters.get(key, default)
        if type(value) not in (int, float) or value % 1:
            raise StartupError(f"Ollama's {name} has {key}: {json.dumps(value)[:60]}, which is not a whole number.")
        return int(value)

    seed = integer("seed", -1)
    max_tokens = integer("num_predict", -1)
    context_length = integer("num_ctx", 0)
    window = max(-1, integer("repeat_last_n", REPEAT_LAST_N))
    template = layers.get("template") or layers.get("prompt")
    messages = read_json_list(layers["messages"]) if "messages" in layers else []
    return Modelfile(
        template=read_text(template) if template else None,
        renderer=str(config.get("renderer") or ""),
        parser=str(config.get("parser") or ""),
        system=read_text(layers["system"]) if "system" in layers else None,
        messages=tuple(_message(name, each) for each in messages),
        generation=_generation(parameters, window),
        seed=None if seed == -1 else seed,
        max_tokens=max_tokens if max_tokens > 0 else None,
        context_length=context_length if context_length > 0 else None,
        repeat_last_n=window,
    )


def _generation(parameters: JsonObject, window: int) -> JsonObject:
    stated = {own: parameters[key] for key, own in _GENERATION_KEYS.items() if key in parameters}
    if window == 0:  # Ollama's way to turn the penalties off
        return {key: value for key, value in stated.items() if key not in _PENALTIES}
    return stated | {"repetition_context_size": max(window, 0)}


def _message(name: str, stated: JsonObject) -> Message:
    match stated:
        case {"role": "system" | "user" | "assistant" as role, "content": str(content)}:
            return Message(role, content)
    raise StartupError(f"Ollama's {name} has a MESSAGE that is not a role and a text.")
