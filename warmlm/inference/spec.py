"""A model's specification: its name, its location and its options. Flags, --config and a scan all give these."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

from warmlm import machine
from warmlm.config.options import MODEL_KEYS
from warmlm.config.variants import list_variants
from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind, require_kind
from warmlm.models.store.matching import match_name
from warmlm.models.store.names import canonical_name, is_path
from warmlm.settings import ModelChoice, Settings, public_name

# These say something about one model's files, so with several models they belong in --config.
_FOR_ONE_MODEL = ("adapter", "adapters", "draft_model", "uses_mtp", "tokenizer", "revision", "chat_template")
_FOR_ONE_PROCESS = ("workers", "sock")
# A model that is loaded need not be loaded again when these change.
_FOR_THE_SERVER = (
    "host port unix_socket api_key allow_origin allow_host request_timeout shutdown_grace log_level models models_dir "
    "library allow_pull configured from_file embedding_model rerank_model idle_unload"
)


@dataclass(frozen=True)
class ModelSpec:
    """It holds nothing that was read from the files, so it stays true when they change."""

    choice: ModelChoice  # the location and the model's own options
    server: Settings  # the flags, for the options that the model does not set
    role: Kind | None = None  # the job that it was named for; with None, the checkpoint decides
    one_of_several: bool = False  # if so, it skips the flags that can't apply, and may be unloaded to make room
    named: bool = True  # by the server's settings, and not just found in a folder, the library or the variants
    in_store: bool = False  # whether its name finds it in the store, even after a pull has moved its files

    @cached_property
    def name(self) -> str:
        is_url = self.location.startswith(("http://", "https://"))
        return self.choice.alias or (canonical_name(self.location) if is_url else public_name(self.location))

    @property
    def location(self) -> str:
        """A path, a Hub id or another name that the store resolves."""
        return self.choice.model

    @cached_property
    def settings(self) -> Settings:
        """The options as they were asked for. `settings_for` fits them to a checkpoint."""
        return self._over(self.server)

    @property
    def names(self) -> list[str]:
        """The model's name, and then those of its LoRA adapters. A name's index is the number of its adapter."""
        return [self.name, *(name for name, _ in self.settings.adapters)]

    def own_name(self, typed: str | None) -> str:
        """Return the name of the adapter that a request's `model` picks, or else the model's."""
        return match_name(typed, self.names) or self.name

    def loads_like(self, other: "ModelSpec") -> bool:
        """Return whether a model that was loaded from the other specification is also this one's."""
        unrelated = {name: getattr(other.settings, name) for name in _FOR_THE_SERVER.split()}
        return replace(self.settings, **unrelated) == other.settings and self.one_of_several == other.one_of_several

    def lasting_choice(self, typed: str) -> ModelChoice:
        """Return the model or the adapter of this name, in a form that means the same to another server."""
        options = dict(self.choice.options)
        if not self.one_of_several:  # the flags were given for this model
            chosen = {name: getattr(self.server, name) for name in MODEL_KEYS if name != "model"}
            options = {name: value for name, value in chosen.items() if value != getattr(Settings, name)} | options
        options.pop("adapters", None)
        adapter = dict(self.settings.adapters).get(self.own_name(typed))
        if adapter:
            options["adapter"] = adapter
        return ModelChoice(self.name if self.in_store else self.location, None, options)

    def open(self, *, download: bool = False) -> Checkpoint:
        """Open the model's files as they are now. Only the server's start may `download`."""
        from warmlm.models.store.resolver import open_checkpoint, open_model  # it would delay the opening of the port

        settings = self.settings
        checkpoint = open_model(settings, download=download)
        if download and settings.draft_model:
            open_checkpoint(settings.draft_model, cache_root=settings.cache_root)
        if download and settings.tokenizer:
            open_checkpoint(settings.tokenizer, weights=False, cache_root=settings.cache_root)
        companions = [settings.adapter, settings.chat_template, settings.draft_model, settings.tokenizer]
        companions += [path for _, path in settings.adapters]
        checkpoint.stamp.watch(*(machine.user_path(str(path)) for path in companions if path))
        require_kind(checkpoint, self.kind_of(checkpoint))
        return checkpoint

    def kind_of(self, checkpoint: Checkpoint) -> Kind:
        """Return the job that the checkpoint is served for. A drafter is of no use alone, so `open` refuses it."""
        return self.role or (Kind.CHAT if checkpoint.kind is Kind.DRAFTER else checkpoint.kind)

    def settings_for(self, checkpoint: Checkpoint) -> Settings:
        config = checkpoint.config
        shared = self.server
        # These apply only to the models that they can apply to, unless they were given for this one.
        optional = {"quantize", "max_seq_len"} if self.one_of_several else shared.from_file
        if self.one_of_several and self.kind_of(checkpoint) in (Kind.EMBEDDER, Kind.RERANKER):
            shared = _for_encoders(shared)
        if "quantize" in optional and config.quantized_bits is not None:
            shared = replace(shared, quantize=None)
        if "max_seq_len" in optional and shared.max_seq_len:
            shared = replace(shared, max_seq_len=min(shared.max_seq_len, config.context_length()))
        settings = self._over(shared)
        in_modelfile = checkpoint.modelfile.context_length
        if in_modelfile and not settings.max_seq_len:
            return replace(settings, max_seq_len=min(in_modelfile, config.context_length()))
        return settings

    def _over(self, shared: Settings) -> Settings:
        return replace(shared, model=self.location, alias=self.name, **self.choice.options)  # type: ignore[arg-type]


def named_specs(settings: Settings) -> list[ModelSpec]:
    """Return the models that the user named, the default first."""
    settings = _with_full_names(settings)
    several = settings.serves_several
    roles = {settings.embedding_model: Kind.EMBEDDER, settings.rerank_model: Kind.RERANKER}
    if settings.sock:
        roles = {settings.model: Kind.CHAT}
    if several:
        settings.refuse("several models; give it for one of them in --config", *_FOR_ONE_MODEL, *_FOR_ONE_PROCESS)
    choices = settings.models or (() if several else (ModelChoice(settings.model, settings.alias),))
    specs = [ModelSpec(choice, settings, roles.get(choice.model), several) for choice in choices]
    for location, kind in ((settings.embedding_model, Kind.EMBEDDER), (settings.rerank_model, Kind.RERANKER)):
        if location and not any(spec.location == location and spec.role is kind for spec in specs):
            specs.append(ModelSpec(ModelChoice(location), _for_encoders(settings), kind, several))
    names = [name for spec in (specs if several else specs[:1]) for name in spec.names]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"two models would be called {name}; give each its own name.")
    return specs


def found_specs(settings: Settings, pulled: Iterable[str]) -> list[ModelSpec]:
    """Return the variants, the models of --models-dir and the library, and the `pulled` ones. It reads the disk."""
    from warmlm.models.store import inventory

    found = [(variant, False) for variant in list_variants()] if settings.library or settings.allow_pull else []
    if settings.models_dir:
        found += [(ModelChoice(each.location, each.name), False) for each in inventory.list_folder(settings.models_dir)]
    if settings.library:
        found += [(ModelChoice(each.location, each.name), True) for each in inventory.list_models(settings.cache_root)]
    found += [(ModelChoice(name, name), True) for name in pulled]
    specs = [ModelSpec(choice, settings, None, True, named=False, in_store=in_store) for choice, in_store in found]
    return sorted(specs, key=lambda spec: spec.name)  # the sort is stable, so the first of a name stays first


def _with_full_names(settings: Settings) -> Settings:
    """Fix what each short name means, so that the model is served under its own name, whatever is pulled later."""

    @cache  # the first model is named twice, and each look reads the whole store
    def full(name: str) -> str:
        if "/" in name or is_path(name):
            return name
        from warmlm.models.store.inventory import full_name

        with suppress(StartupError):  # opening the model reports it
            return full_name(name, settings.cache_root)
        return name

    return replace(
        settings,
        model=full(settings.model),
        models=tuple(replace(choice, model=full(choice.model)) for choice in settings.models),
        embedding_model=settings.embedding_model and full(settings.embedding_model),
        rerank_model=settings.rerank_model and full(settings.rerank_model),
    )


def _for_encoders(settings: Settings) -> Settings:
    """Return the flags that apply to an embedding model or a reranker, which are none of those for generation."""
    return Settings(
        trust_remote_code=settings.trust_remote_code,
        no_mmap=settings.no_mmap,
        device=settings.device,
        threads=settings.threads,
        memory_limit=settings.memory_limit,
        idle_unload=settings.idle_unload,
        truncate=settings.truncate,
        cache_dir=settings.cache_dir,
    )
