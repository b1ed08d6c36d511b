"""Describes a model's own defaults as a Modelfile has them, for /api/show."""

import json

from warmlm.inference.defaults import stated_defaults
from warmlm.inference.info import ModelInfo
from warmlm.inference.spec import ModelSpec
from warmlm.json_types import Json, JsonObject
from warmlm.models.checkpoint.modelfile import REPEAT_LAST_N

# Ollama's name for each sampling option.
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")}
_SAMPLING |= {"seed": "seed", "repetition_penalty": "repeat_penalty"}


def modelfile_fields(spec: ModelSpec, info: ModelInfo) -> JsonObject:
    """Return the fields `parameters`, `messages` and `modelfile`. `ollama create` can read that Modelfile back."""
    checkpoint = spec.open()
    settings = spec.settings_for(checkpoint)
    stated = stated_defaults(checkpoint, settings)
    values: list[tuple[str, Json]] = [
        *((theirs, stated.sampling.get(ours)) for ours, theirs in _SAMPLING.items()),
        ("repeat_last_n", None if stated.repeat_last_n == REPEAT_LAST_N else stated.repeat_last_n),
        ("num_ctx", settings.max_seq_len),
        ("num_predict", stated.max_tokens),
        *(("stop", stop) for stop in stated.stops),
    ]
    parameters = [(name, value) for name, value in values if value is not None]
    messages = [(message.role, message.content) for message in stated.messages]

    lines = [f"FROM {info.name}"]
    if info.system:
        lines.append(f"SYSTEM {_quoted(info.system)}")
    lines += [f"PARAMETER {name} {_quoted(value)}" for name, value in parameters]
    lines += [f"MESSAGE {role} {_quoted(text)}" for role, text in messages]
    return {
        "modelfile": "\n".join(lines) + "\n",
        "parameters": "\n".join(f"{name:<30} {json.dumps(value, ensure_ascii=False)}" for name, value in parameters),
        "messages": [{"role": role, "content": text} for role, text in messages],
    }


def _quoted(value: Json) -> str:
    """A Modelfile has no escapes, and a text between triple quotes may span lines."""
    return f'"""{value}"""' if isinstance(value, str) else str(value)
