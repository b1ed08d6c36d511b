"""Reads the requests of /api/create and /api/copy, and saves the variant that each describes."""

from dataclasses import replace
from pathlib import Path

from warmlm.api.parse.fields import Fields
from warmlm.config.tables import Mistake, model_table, read_model
from warmlm.config.variants import save_variant
from warmlm.errors import RequestError, StartupError
from warmlm.inference.catalog import Catalog
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.modelfile import LACKING
from warmlm.models.store.names import canonical_name
from warmlm.settings import ModelChoice

_FROM_FILES = "makes a model from files; put them in --models-dir or the config file, and create it from that model"
_OWN_FORMAT = "can't be set here; give a Jinja template as chat_template, in the config file"
_REFUSED = {
    **dict.fromkeys(("files", "adapters", "draft_files", "path"), _FROM_FILES),
    **dict.fromkeys(("template", "renderer", "parser"), _OWN_FORMAT),
    **dict.fromkeys(("quantize", "quantization", "draft_quantize"), "can't be set here; set it in the config file"),
    "modelfile": "is from an older API; send from, system and parameters",
    "remote_host": "names another server, and warmlm forwards nothing",
}

# Ollama's parameters, by the key that each has in a model's table.
_SAME_NAMES = "temperature top_p top_k min_p seed stop repeat_penalty repeat_last_n presence_penalty frequency_penalty"
_KEYS = {name: name for name in _SAME_NAMES.split()}
_KEYS |= {"repeat_penalty": "repetition_penalty", "num_ctx": "max_seq_len", "num_predict": "max_tokens"}
_HARMLESS = ("num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "draft_num_predict")


def create(catalog: Catalog, name: str, fields: Fields) -> None:
    for field, reason in _REFUSED.items():
        if fields.get(field):
            fields.refuse(field, reason)
    changes = _read_parameters(fields.object("parameters"))
    if fields.string("system"):
        changes["system"] = fields.get("system")
    if fields.get("messages"):
        changes["messages"] = _read_messages(fields)
    _save(catalog, name, fields.required_string("from"), changes)


def copy(catalog: Catalog, fields: Fields) -> None:
    _save(catalog, fields.required_string("destination"), fields.required_string("source"), {})


def _save(catalog: Catalog, name: str, source: str, changes: JsonObject) -> None:
    """Save the source with its own options and these changes. From then on, the two are independent."""
    name = canonical_name(name)
    handle = catalog.find(source)
    if catalog.several and any(name in each.spec.names for each in catalog.handles if each.spec.named):
        raise RequestError(f"{name} is named by the server's own settings; pick another name", "model")
    if changes.keys() - {"max_seq_len"} and handle.describe().kind in (Kind.EMBEDDER, Kind.RERANKER):
        raise RequestError(f"{handle.spec.name} writes no text, so it takes no system prompt or parameters", "from")
    try:
        table = model_table(handle.spec.lasting_choice(source)) | changes
        variant = read_model(name, table, Path("/"), "parameters")
        save_variant(_within_context(variant, handle.spec.open().config.context_length()))
    except (Mistake, StartupError) as error:
        raise RequestError(str(error).rstrip(".")) from None
    catalog.rescan(now=True)


def _within_context(variant: ModelChoice, context: int) -> ModelChoice:
    """Cut `num_ctx` to the model's context, as Ollama does."""
    wanted = variant.options.get("max_seq_len")
    if isinstance(wanted, int) and wanted > context:
        return replace(variant, options={**variant.options, "max_seq_len": context})
    return variant


def _read_parameters(parameters: Fields) -> JsonObject:
    changes = {}
    for name, value in parameters.values.items():
        if value is None or name in _HARMLESS or LACKING.get(name, ...) == value:
            continue
        if name not in _KEYS:
            parameters.refuse(name[:100], f"is not one that warmlm has; these are: {', '.join(_KEYS)}")
        is_whole = isinstance(value, float) and value.is_integer()  # Go's clients may write 4096 as 4096.0
        changes[_KEYS[name]] = int(value) if is_whole else value
    if changes.get("max_tokens") == -2:  # until the context is full, which is what no cap means here
        changes["max_tokens"] = -1
    return changes


def _read_messages(fields: Fields) -> list[JsonObject]:
    """Return each message's role and text. A past reply's thinking is left out, as templates leave it out."""
    messages = fields.get("messages")
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        fields.invalid("messages", "a list of messages")
    if any(message.get("images") or message.get("tool_calls") for message in messages):
        fields.refuse("messages", "can be saved only as text, without images or tool calls")
    return [{"role": message.get("role"), "content": message.get("content") or ""} for message in messages]
