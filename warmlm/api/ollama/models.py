"""Describes models for /api/tags, /api/ps and /api/show. None of these loads any weights."""

import time
from dataclasses import asdict, replace
from functools import lru_cache

from warmlm.api.ollama.exchange import timestamp
from warmlm.api.ollama.modelfile import modelfile_fields
from warmlm.api.ollama.names import tagged
from warmlm.errors import StartupError
from warmlm.inference.handle import ModelHandle
from warmlm.inference.info import ModelInfo
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.kinds import Kind

_FOREVER_SECONDS = 200 * 365 * 86400  # Ollama also gives a distant date for "never"
# Editors such as Continue send a `suffix` only if the template has `.Suffix` in it, as Ollama's own templates do.
_INFILL_COMMENT = "{# This model fills in the middle: .Prompt and .Suffix go between its FIM tokens. #}"


def listed(info: ModelInfo) -> JsonObject:
    parameters = info.parameters
    return {
        # Apps pick a model by `model`, and show `name`. A file's name is shown as it is.
        "name": info.name if info.name.endswith(".gguf") else tagged(info.name),
        "model": tagged(info.name),
        "modified_at": timestamp(info.modified),
        "size": info.file_bytes,
        "digest": info.digest,
        "details": {
            "parent_model": "",
            "format": info.format,
            "family": info.family,
            "families": [info.family],
            "parameter_size": f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M",
            "quantization_level": info.precision,
            "embedding_length": info.hidden_size,
            "context_length": info.context,
        },
    }


def running(handle: ModelHandle) -> list[JsonObject]:
    """Describe a model and its adapters, if it is loaded."""
    model, memory = handle.model, handle.memory
    if not (model and memory):
        return []
    figures: JsonObject = {
        "size": memory.weights,
        "size_vram": memory.weights if model.info.kernels in ("metal", "cuda") else 0,
        "expires_at": timestamp(time.time() + min(handle.expires_in, _FOREVER_SECONDS)),
        "context_length": model.info.context,
    }
    if memory.experts:
        figures["experts_on_disk"] = asdict(memory.experts.report())
    return [{**listed(replace(model.info, name=name)), **figures} for name in handle.spec.names]


def shown(handle: ModelHandle, name: str | None) -> JsonObject:
    info = handle.describe(name)
    summary = listed(info)
    return {
        **_modelfile(handle, info),
        "system": info.system,
        "details": summary["details"],
        "model_info": {
            "general.architecture": info.family,
            "general.basename": info.name,
            "general.parameter_count": info.parameters,
            f"{info.family}.context_length": info.context,
            f"{info.family}.embedding_length": info.hidden_size,
        },
        "modified_at": summary["modified_at"],
        **_abilities(handle, info),
    }


@lru_cache(maxsize=256)  # opening the checkpoint reads its header
def _modelfile_fields(handle: ModelHandle, info: ModelInfo, options: str) -> JsonObject:
    """`options` is only part of the cache's key: a model's defaults may change while its files stay the same."""
    return modelfile_fields(handle.spec, info)


def _modelfile(handle: ModelHandle, info: ModelInfo) -> JsonObject:
    try:
        return _modelfile_fields(handle, info, repr(handle.spec))
    except StartupError:  # A loaded model goes on answering after its files are removed.
        return {"modelfile": f"FROM {info.name}\n"}


@lru_cache(maxsize=256)  # apps ask again every few seconds, and a tokenizer is slow to read
def _abilities(handle: ModelHandle, info: ModelInfo) -> JsonObject:
    if info.kind in (Kind.EMBEDDER, Kind.RERANKER):
        return {"template": "", "capabilities": ["embedding" if info.kind is Kind.EMBEDDER else "rerank"]}
    from warmlm.chat.prompts.prompter import Prompter  # Its libraries would delay the opening of the port.
    from warmlm.models.checkpoint.tokenizer import load_tokenizer

    model = handle.model
    if model and not handle.outdated:
        prompter = model.prompter
    else:
        checkpoint = handle.spec.open()
        tokenizer = load_tokenizer(checkpoint, handle.spec.settings_for(checkpoint))
        prompter = Prompter(tokenizer.vocabulary, tokenizer.template, info.context or 0)
    optional = {"insert": prompter.can_infill, "vision": "vision" in info.capabilities, "thinking": prompter.can_think}
    capabilities = ["completion", "tools", *(name for name, is_able in optional.items() if is_able)]
    template = prompter.template.source
    if prompter.can_infill and ".Suffix" not in template:
        template += _INFILL_COMMENT
    return {"template": template, "capabilities": capabilities}
