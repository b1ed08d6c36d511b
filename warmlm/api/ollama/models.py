"""Describes models for /api/tags, /api/ps and /api/show. None of these loads any weights."""

import time
from weakref import WeakKeyDictionary

from warmlm.api.ollama.exchange import timestamp
from warmlm.inference.entry import Entry
from warmlm.json_types import Json, JsonObject
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.kinds import Kind

_FOREVER_SECONDS = 200 * 365 * 86400  # Ollama too gives a far date for "never"
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class Descriptions:
    """Keeps what it has read from each model's files, since apps ask again every few seconds."""

    def __init__(self) -> None:
        self._facts: WeakKeyDictionary[Entry, _Facts] = WeakKeyDictionary()

    def listed(self, entry: Entry) -> JsonObject:
        facts = self._of(entry)
        return {
            "name": entry.name,
            "model": entry.name,
            "modified_at": facts.modified_at,
            "size": facts.size,
            "digest": facts.digest,
            "details": {**facts.details, "context_length": _context(entry)},
        }

    def running(self, entry: Entry) -> JsonObject:
        served = entry.served
        assert served
        return {
            **self.listed(entry),
            "size": served.weight_bytes,
            "size_vram": served.weight_bytes if served.kernels in ("metal", "cuda") else 0,
            "expires_at": timestamp(time.time() + min(served.expires_in, _FOREVER_SECONDS)),
            "context_length": _context(entry),
        }

    def shown(self, entry: Entry) -> JsonObject:
        facts = self._of(entry)
        if facts.abilities is None:
            facts.abilities = _abilities(entry)
        listed = self.listed(entry)
        family = facts.details["family"]
        model_info = {
            "general.architecture": family,
            "general.basename": entry.name,
            "general.parameter_count": facts.parameters,
            f"{family}.context_length": _context(entry),
            f"{family}.embedding_length": facts.details["embedding_length"],
        }
        return {
            "modelfile": f"FROM {entry.name}\n",
            "system": entry.settings.system or entry.checkpoint.modelfile.system or "",
            "details": listed["details"],
            "model_info": model_info,
            "modified_at": listed["modified_at"],
            **facts.abilities,
        }

    def _of(self, entry: Entry) -> "_Facts":
        if entry not in self._facts:
            self._facts[entry] = _Facts(entry)
        return self._facts[entry]


class _Facts:
    def __init__(self, entry: Entry) -> None:
        checkpoint = entry.checkpoint
        config = checkpoint.config
        self.size = checkpoint.weight_bytes
        self.digest = files_digest([checkpoint])
        self.modified_at = timestamp(checkpoint.path.stat().st_mtime)
        self.parameters = _parameters(entry)
        self.abilities: JsonObject | None = None  # read on demand, since that needs the tokenizer
        bits = config.quantized_bits or entry.settings.quantize
        dtype = str(config.text.get("dtype") or config.text.get("torch_dtype"))
        self.details: dict[str, Json] = {
            "parent_model": "",
            "format": checkpoint.format,
            "family": config.model_type,
            "families": [config.model_type],
            "parameter_size": f"{self.parameters / 1e9:.1f}B"
            if self.parameters >= 1e9
            else f"{self.parameters / 1e6:.0f}M",
            "quantization_level": f"Q{bits}" if bits else _DTYPES.get(dtype, "unknown"),
            "embedding_length": config.text.get("hidden_size") or 0,
        }


def _parameters(entry: Entry) -> int:
    """Returns the number of parameters. For MLX's packed weights, it is an estimate from their size."""
    checkpoint = entry.checkpoint
    bits = checkpoint.config.quantized_bits
    if bits and checkpoint.format == "safetensors":
        return round(checkpoint.weight_bytes * 8 / (bits + 0.5))
    return checkpoint.parameter_count


def _context(entry: Entry) -> int:
    served = entry.served
    if served is None:
        return entry.settings.max_seq_len or entry.checkpoint.config.context_length()
    return served.embedding.maximum if served.embedding else served.prompter.maximum + 1


def _abilities(entry: Entry) -> JsonObject:
    if entry.kind in (Kind.EMBEDDER, Kind.RERANKER):
        return {"template": "", "capabilities": ["embedding" if entry.kind is Kind.EMBEDDER else "rerank"]}
    from warmlm.chat.prompts.prompter import Prompter
    from warmlm.models.checkpoint.tokenizer import load_tokenizer
    from warmlm.models.vision.support import why_no_images

    served = entry.served
    if served:
        prompter = served.prompter
        has_vision = served.images is not None
    else:
        tokenizer = load_tokenizer(entry.checkpoint, entry.settings)
        prompter = Prompter(tokenizer.vocabulary, tokenizer.template, _context(entry))
        has_vision = why_no_images(entry.settings, entry.checkpoint.path) is None
    optional = {"insert": prompter.can_infill, "vision": has_vision, "thinking": prompter.can_think}
    capabilities = ["completion", "tools", *(name for name, is_able in optional.items() if is_able)]
    return {"template": prompter.template.source, "capabilities": capabilities}
