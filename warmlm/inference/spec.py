"""A model's specification: its name, its location and its options. Flags, --config and a scan all give these."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind, require_kind
from warmlm.models.store.names import canonical_name
from warmlm.settings import ModelChoice, Settings, public_name

# These say something about one model's files, so with several models they belong in --config.
_FOR_ONE_MODEL = ("adapter", "adapters", "draft_model", "uses_mtp", "tokenizer", "revision", "chat_template")
_FOR_ONE_PROCESS = ("workers", "sock")


@dataclass(frozen=True)
class ModelSpec:
    """It holds nothing that was read from the files, so it stays true when they change."""

    choice: ModelChoice  # the location and the model's own options
    server: Settings  # the flags, for the options that the model does not set
    role: Kind | None = None  # the job that it was named for; with None, the checkpoint decides
    one_of_several: bool = False  # if so, it skips the flags that can't apply, and may be unloaded to make room
    named: bool = True  # by the user, and not just found in a folder or the library

    @cached_property
    def name(self) -> str:
        return self.choice.alias or public_name(self.location)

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

    def adapter_number(self, name: str | None) -> int:
        """Return the adapter that a request's `model` picks, or 0 for the base model."""
        return self.names.index(match_name(name, self.names) or self.name)

    def open(self, *, download: bool = False) -> Checkpoint:
        """Open the model's files as they are now. Only the server's start may `download`."""
        from warmlm.models.store.resolver import open_checkpoint, open_model  # the Hub's client is slow to import

        settings = self.settings
        checkpoint = open_model(settings, download=download)
        if download and settings.draft_model:
            open_checkpoint(settings.draft_model, cache_root=settings.cache_root)
        if download and settings.tokenizer:
            open_checkpoint(settings.tokenizer, weights=False)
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
        if self.one_of_several:
            if self.kind_of(checkpoint) in (Kind.EMBEDDER, Kind.RERANKER):
                shared = _for_encoders(shared)
            if config.quantized_bits is not None:
                shared = replace(shared, quantize=None)
            if shared.max_seq_len:
                shared = replace(shared, max_seq_len=min(shared.max_seq_len, config.context_length()))
        settings = self._over(shared)
        in_modelfile = checkpoint.modelfile.context_length
        if in_modelfile and not settings.max_seq_len:
            return replace(settings, max_seq_len=min(in_modelfile, config.context_length()))
        return settings

    def _over(self, shared: Settings) -> Settings:
        return replace(shared, model=self.location, alias=self.name, **self.choice.options)  # type: ignore[arg-type]


def match_name(name: str | None, names: Iterable[str]) -> str | None:
    """Return the one of `names` that a request means. NAME and NAME:latest are the same model."""
    if not name:
        return None
    matches = [each for each in names if canonical_name(each) == canonical_name(name)]
    return name if name in matches else next(iter(matches), None)


def named_specs(settings: Settings) -> list[ModelSpec]:
    """Return the models that the user named, the default first."""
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


def found_spec(settings: Settings, name: str, location: str) -> ModelSpec:
    """Return the specification of a model that a scan or a pull has found."""
    return ModelSpec(ModelChoice(location, name), settings, one_of_several=True, named=False)


def _for_encoders(settings: Settings) -> Settings:
    """Return the flags that apply to an embedding model or a reranker, which are none of those for generation."""
    return Settings(
        trust_remote_code=settings.trust_remote_code,
        device=settings.device,
        threads=settings.threads,
        memory_limit=settings.memory_limit,
        idle_unload=settings.idle_unload,
        truncate=settings.truncate,
        cache_dir=settings.cache_dir,
    )
