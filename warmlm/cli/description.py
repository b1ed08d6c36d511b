"""Describes a model, for `warmlm show` and a chat's `/show`. A description is what /api/show answers."""

import argparse
import json
import sys

from warmlm.cli.connection import running_server
from warmlm.cli.flags import choose_model
from warmlm.cli.terminal import note, print_table, write
from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.settings import Settings

PARTS = ("info", "system", "parameters", "template", "modelfile", "license")


def find_description(arguments: argparse.Namespace, settings: Settings) -> JsonObject:
    """Ask the running server about the model `arguments.name`, or else read its files. No weights are loaded."""
    running = running_server(arguments, settings)
    if running:
        connection, model = running
        return connection.describe(model)

    from warmlm.api.ollama.models import shown
    from warmlm.inference.handle import ModelHandle
    from warmlm.inference.loop import InferenceLoop
    from warmlm.inference.metrics import Metrics
    from warmlm.inference.spec import named_specs

    spec = named_specs(choose_model(settings, arguments.name))[0]
    never_started = InferenceLoop(lambda: None, lambda: None)
    handle = ModelHandle(spec, never_started, Metrics())
    error = handle.describe().error
    if error:
        raise StartupError(error)
    return shown(handle, None)


def print_part(part: str, description: JsonObject, system: str | None = None, chosen: JsonObject | None = None) -> None:
    """Print one of `PARTS`. A chat's own system prompt and chosen parameters replace the model's."""
    texts = {name: description.get(name) or "" for name in PARTS}
    texts["system"] = system or texts["system"]
    texts["parameters"] = _merged_parameters(texts["parameters"], chosen or {})
    if part == "info":
        print_table(_summary(description, texts["system"], texts["parameters"]))
    elif texts[part]:
        write(texts[part].removesuffix("\n") + "\n", sys.stdout)
    else:
        note(f"This model states no {'system prompt' if part == 'system' else part}.")


def _merged_parameters(stated: str, chosen: JsonObject) -> str:
    """Return a line for each parameter, as in a Modelfile: a name and then a value."""
    lines = [" ".join(line.split(maxsplit=1)) for line in stated.splitlines()]
    lines = [line for line in lines if line.partition(" ")[0] not in chosen]
    for name, value in chosen.items():
        values = value if isinstance(value, list) else [value]
        lines += [f"{name} {json.dumps(each, ensure_ascii=False)}" for each in values]
    return "\n".join(lines)


def _summary(description: JsonObject, system: str, parameters: str) -> list[tuple[str, str]]:
    details = description["details"]
    rows = [
        ("name", description["model_info"]["general.basename"]),
        ("architecture", details["family"]),
        ("size", f"{details['parameter_size']} parameters"),
        ("weights", f"{details['quantization_level']}, {details['format']}"),
        ("context length", details["context_length"]),
        ("embedding length", details["embedding_length"]),
        ("capabilities", ", ".join(description["capabilities"])),
        ("parameters", ", ".join(parameters.splitlines())),
        ("system", " ".join(system.split())),
    ]
    return [(name, str(value)) for name, value in rows if value]
