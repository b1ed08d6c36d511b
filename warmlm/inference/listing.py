"""Works out which models the settings name, and which settings each of them gets."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from warmlm.errors import StartupError
from warmlm.inference.entry import Entry
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind, require_kind
from warmlm.models.store import inventory as library
from warmlm.models.store.resolver import open_checkpoint, open_model
from warmlm.settings import ModelChoice, Settings, public_name

log = logging.getLogger("warmlm")

# These say something about one model's files, so with several models they belong in --config.
_FOR_ONE_MODEL = "adapter adapters draft_model uses_mtp tokenizer revision chat_template workers sock"


def named_entries(settings: Settings) -> list[Entry]:
    """Return the models that the user named, the default first. This downloads those that are not here yet."""
    if settings.serves_several:
        settings.refuse("several models; give it for one of them in --config", *_FOR_ONE_MODEL.split())
        entries = [_one_of_several(settings, choice) for choice in settings.models]
    else:
        entries = [_only_model(settings)]
    entries += [adapter for entry in entries for adapter in _adapter_entries(entry)]
    for name, kind in ((settings.embedding_model, Kind.EMBEDDER), (settings.rerank_model, Kind.RERANKER)):
        if name and not any(entry.settings.model == name and entry.kind is kind for entry in entries):
            entries.append(_entry(_for_encoder(settings, name), kind))
    _refuse_clashes(entries, several=settings.serves_several)
    for entry in entries:  # so that no request starts a download
        open_draft(entry.settings)
        if entry.settings.tokenizer:
            open_checkpoint(entry.settings.tokenizer, weights=False)
    return entries


def found_models(settings: Settings) -> dict[str, str]:
    """Return the locations of the models in --models-dir and in the library, by name. The first of a name wins."""
    found = library.list_folder(settings.models_dir) if settings.models_dir else []
    if settings.library:
        found += library.list_models(settings.cache_root)
    return {each.name: each.location for each in reversed(found)}


def found_entry(settings: Settings, name: str, location: str) -> Entry | None:
    """Return the entry of a model that is on this machine, or None if it is not one that can be served."""
    try:
        entry = _one_of_several(settings, ModelChoice(location, name))
    except StartupError as error:
        log.warning("%s is not offered: %s", name, error)
        return None
    entry.named = False
    return entry


def open_draft(settings: Settings) -> Checkpoint | None:
    """Open the draft model, if the settings name one."""
    return open_checkpoint(settings.draft_model, cache_root=settings.cache_root) if settings.draft_model else None


def _adapter_entries(base: Entry) -> list[Entry]:
    named = enumerate(base.settings.adapters, 1)
    return [replace(base, name=name, base=base, adapter=number) for number, (name, _) in named]


def _only_model(settings: Settings) -> Entry:
    if settings.models:
        settings = _with_choice(settings, settings.models[0])
    if settings.sock:
        return Entry(settings.model_name, settings, open_model(settings), Kind.CHAT)
    roles = {settings.embedding_model: Kind.EMBEDDER, settings.rerank_model: Kind.RERANKER}
    return _entry(settings, roles.get(settings.model))


def _one_of_several(settings: Settings, choice: ModelChoice) -> Entry:
    """Give a model those of the server's flags that can apply to it, and then its own options."""
    entry = _entry(_with_choice(settings, choice), None)
    config = entry.checkpoint.config
    shared = settings
    if entry.kind not in (Kind.CHAT, Kind.DIFFUSION):
        shared = _for_encoder(settings, choice.model)
    if config.quantized_bits is not None:
        shared = replace(shared, quantize=None)
    if shared.max_seq_len:
        shared = replace(shared, max_seq_len=min(shared.max_seq_len, config.context_length()))
    entry.settings = _with_modelfile(_with_choice(shared, choice), entry.checkpoint)
    return entry


def _with_choice(settings: Settings, choice: ModelChoice) -> Settings:
    options: Mapping[str, object] = {"model": choice.model, "alias": choice.alias, **choice.options}
    return replace(settings, **options)  # type: ignore[arg-type]


def _for_encoder(settings: Settings, name: str) -> Settings:
    """Return the settings of an embedding model or a reranker, to which the flags for generation don't apply."""
    return Settings(
        model=name,
        trust_remote_code=settings.trust_remote_code,
        device=settings.device,
        threads=settings.threads,
        memory_limit=settings.memory_limit,
        idle_unload=settings.idle_unload,
        truncate=settings.truncate,
        cache_dir=settings.cache_dir,
    )


def _entry(settings: Settings, kind: Kind | None) -> Entry:
    checkpoint = open_model(settings)
    # A drafter is of no use alone.
    kind = kind or (Kind.CHAT if checkpoint.kind is Kind.DRAFTER else checkpoint.kind)
    require_kind(checkpoint, kind)
    return Entry(settings.model_name, _with_modelfile(settings, checkpoint), checkpoint, kind)


def _with_modelfile(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Give an Ollama model the context of its Modelfile, unless the user chose one."""
    wanted = checkpoint.modelfile.context_length
    if settings.max_seq_len or not wanted:
        return settings
    return replace(settings, max_seq_len=min(wanted, checkpoint.config.context_length()))


def _refuse_clashes(entries: list[Entry], *, several: bool) -> None:
    for index, entry in enumerate(entries):
        for earlier in entries[:index]:
            if (several or entry.base or earlier.base) and earlier.name == entry.name:
                raise StartupError(f"two models would be called {entry.name}; give each its own name.")
            if not (several or entry.base or earlier.base) and earlier.kind is entry.kind:
                first = public_name(earlier.settings.model)
                raise StartupError(f"{first} is that kind of model too; name both as MODEL, or give a chat model.")
