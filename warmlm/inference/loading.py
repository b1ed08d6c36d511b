"""Puts an engine together from the settings. It runs on the inference thread."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from warmlm import machine
from warmlm.chat.prompt import Prompter
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import StartupError
from warmlm.inference.budget import context_within, room_beside
from warmlm.inference.distributed.root import Root
from warmlm.inference.engines.decode.engine import Engine
from warmlm.inference.engines.decode.parts import Resident, load_resident
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.engines.diffusion.engine import MaskedModel, Unmasker, refuse_what_needs_order
from warmlm.inference.engines.embedding import Embedder
from warmlm.inference.engines.outside import OutsideEngine
from warmlm.inference.generator import Generator, Stepper
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.request import Sampling
from warmlm.inference.residence import Residence, Tenant
from warmlm.inference.sampling.grammar import Grammars
from warmlm.inference.served import ServedModel
from warmlm.kernels.backend import Backend, wire_memory
from warmlm.models.embedding import Recipe
from warmlm.models.families import bert, llada
from warmlm.models.hub import find_folder, read_json
from warmlm.models.load import build_model, is_dflash, quantized_bits
from warmlm.models.shard import check_machine_count
from warmlm.models.tokenizer import context_length, load_template, load_vocabulary, sampling_defaults
from warmlm.models.vision.support import why_no_images
from warmlm.settings import Settings, public_name

if TYPE_CHECKING:
    from warmlm.models.vision.processor import Processor

log = logging.getLogger("warmlm")

_QUICK_WEIGHTS_BYTES = 2**30  # these load while the tokenizer does
_IMAGE_BYTES = 384 * 2**20  # for decoding and encoding one, and for the features that are kept
_Wake = Callable[[], None]


def load(settings: Settings, folder: Path, backend: Backend) -> ServedModel:
    if settings.sock:
        return _Loader(settings, folder, backend).outside(settings.sock)
    if settings.quantize and quantized_bits(folder) not in (None, settings.quantize):
        raise StartupError(f"{settings.model} is quantised already; drop --quantize, or give the unquantised model.")
    if is_dflash(folder):
        raise StartupError(f"{settings.model} is a drafter; pass it as --draft, beside the model that it was made for.")
    if backend.advice:
        log.warning("running on stock MLX, which is many times slower: %s", backend.advice)
    config = read_json(folder / "config.json")
    is_bert = config.get("model_type") in bert.MODEL_TYPES
    loader = _Loader(replace(settings, memory_limit=wire_memory(backend, settings.memory_limit)), folder, backend)
    if settings.embedding_model == settings.model or (is_bert and (folder / "modules.json").exists()):
        return loader.embedding_alone()
    if is_bert and not bert.has_head(config):
        raise StartupError(f"{settings.model} is an encoder that can't write; serve it as --embedding-model.")
    if is_bert or config.get("model_type") in llada.MODEL_TYPES:
        return loader.diffusion()
    return loader.across_machines() if settings.workers else loader.autoregressive()


class _Loader:
    """One method for each kind of model."""

    def __init__(self, settings: Settings, folder: Path, backend: Backend) -> None:
        self._settings, self._folder, self._backend = settings, folder, backend
        self._recipe: Recipe | None = None
        self._width = 0  # of the logits; 0 until the first load
        self._mode = "baseline"

    def autoregressive(self) -> ServedModel:
        settings, folder, backend = self._settings, self._folder, self._backend
        draft_folder = find_folder(settings.draft_model) if settings.draft_model else None
        blind = why_no_images(settings, folder)
        processor = None if blind else self._processor(draft_folder)

        def load_engine(settings: Settings, scheduler: Scheduler, wake: _Wake) -> Stepper:
            resident = load_resident(settings, folder, backend, draft_folder, processor)
            prompter, drafter = reading.result(), resident.drafter
            pool = self._pool(resident.weight_bytes) - _IMAGE_BYTES * bool(processor)
            pool -= drafter.fit_cache(pool // 8) if drafter else 0
            return self._engine(scheduler, wake, prompter, resident, pool)

        with ThreadPoolExecutor(1, "warmlm-tokenizer") as helper:
            reading = helper.submit(self._prompter, draft_folder)
            if sum(path.stat().st_size for path in folder.glob("*.safetensors")) > _QUICK_WEIGHTS_BYTES:
                reading.result()  # a bad tokenizer or template is reported before the long wait
            residence = Residence(settings, Tenant(load_engine), self._embedding())
        return replace(self._served(residence, reading.result()), why_no_images=blind or "", images=processor)

    def across_machines(self) -> ServedModel:
        settings, folder = self._settings, self._folder
        settings.refuse("a model that --workers share", "adapter", "draft_model")
        if settings.cache_disk not in (0, Settings.cache_disk):
            raise StartupError("a model that --workers share has its cache in memory only; drop --cache-disk.")
        blind = why_no_images(settings, folder)
        check_machine_count(settings, folder, 1 + len(settings.workers))
        prompter = self._prompter()

        def load_root(settings: Settings, scheduler: Scheduler, wake: _Wake) -> Stepper:
            return Root(settings, folder, scheduler, wake, partial(self._engine, scheduler, wake, prompter))

        residence = Residence(settings, Tenant(load_root), self._embedding())
        return replace(self._served(residence, prompter), why_no_images=blind or "")

    def diffusion(self) -> ServedModel:
        settings, prompter = self._settings, self._prompter()
        settings.refuse("a masked-diffusion model", "adapter", "draft_model", "block_size", "workers")
        tokenizer, config = prompter.vocabulary.tokenizer, read_json(self._folder / "config.json")
        if (mask := config.get("mask_token_id", tokenizer.mask_token_id)) is None:
            raise StartupError(f"{settings.model} does not say which token is its mask.")
        if config["model_type"] in bert.MODEL_TYPES:
            prompter.frame = ([tokenizer.cls_token_id], [tokenizer.sep_token_id])

        def load_unmasker(settings: Settings, scheduler: Scheduler, wake: _Wake) -> Stepper:
            model = MaskedModel(
                build_model(settings.model, self._folder, settings, overrides=settings.model_config), self._backend
            )
            self._note(prompter, model.footprint, pool := self._pool(model.weight_bytes), model.width, "diffusion")
            return Unmasker(model, scheduler, prompter, mask, pool)

        return self._served(
            Residence(settings, Tenant(load_unmasker, refuse_what_needs_order), self._embedding()), prompter
        )

    def embedding_alone(self) -> ServedModel:
        settings = self._settings
        if settings.embedding_model not in (None, settings.model):
            raise StartupError(f"{settings.model} is an embedding model too; serve one, or give a chat model as MODEL.")
        settings.refuse(
            "an embedding model", "adapter", "draft_model", "workers", "chat_template", "temperature", "top_p"
        )
        prompter = self._prompter()
        tenant = self._embedder(settings, self._folder, prompter)
        return replace(self._served(Residence(settings, None, tenant), prompter), generates=False)

    def outside(self, path: Path) -> ServedModel:
        settings = self._settings
        unused = ("adapter", "quantize", "draft_model", "temperature", "idle_unload", "workers", "embedding_model")
        settings.refuse("an outside engine, which --sock names", *unused)
        prompter, self._mode = self._prompter(), "socket"
        engine = OutsideEngine(path, prompter.vocabulary, prompter.maximum + 1, settings.request_timeout)
        return replace(self._served(engine, prompter), defaults=Sampling(temperature=0), kernels=None)

    def _engine(self, scheduler: Scheduler, wake: _Wake, prompter: Prompter, resident: Resident, pool: int) -> Engine:
        mode = resident.drafter.mode if resident.drafter else "baseline"
        self._note(prompter, resident.footprint, pool, resident.runner.width, mode)
        return Engine(resident, pool, scheduler, wake, prompter)

    def _served(self, engine: Generator, prompter: Prompter) -> ServedModel:
        settings, vocabulary = self._settings, prompter.vocabulary
        flags: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p, "seed": settings.seed}
        # LLaDA's files state no temperature, and it is made to be run at 0.
        stated = sampling_defaults(self._folder, 0.0 if self._mode == "diffusion" else 1.0)
        width = self._width or len(vocabulary)
        return ServedModel(
            name=settings.model_name,
            engine=engine,
            prompter=prompter,
            grammars=Grammars(vocabulary, width),
            defaults=replace(stated, **{name: each for name, each in flags.items() if each is not None}),
            token_count=min(len(vocabulary), width),
            kernels=self._backend.name,
            mode=self._mode,
            embedding=self._recipe,
        )

    def _pool(self, weight_bytes: int) -> int:
        mx.clear_cache()
        machine.return_freed_memory()
        return room_beside(weight_bytes, self._settings.memory_limit, loaded=True)

    def _note(self, prompter: Prompter, footprint: Footprint, pool: int, width: int, mode: str) -> None:
        """Takes what clients are told from the first load. A reload does not change it."""
        if self._width:
            return
        self._width, self._mode = width, mode
        if (context := context_within(self._settings.model, footprint, pool, prompter.maximum + 1)) <= prompter.maximum:
            log.warning(
                "the context is cut from %d tokens to the %d that --memory-limit holds", prompter.maximum + 1, context
            )
            prompter.shorten(context, "no more fits within the server's --memory-limit")

    def _embedding(self) -> Tenant | None:
        """For one that is served beside another model, whose flags don't apply to it."""
        if not (name := self._settings.embedding_model):
            return None
        own = Settings(
            model=name, trust_remote_code=self._settings.trust_remote_code, memory_limit=self._settings.memory_limit
        )
        folder = find_folder(name)
        return self._embedder(own, folder, _Loader(own, folder, self._backend)._prompter())

    def _embedder(self, settings: Settings, folder: Path, prompter: Prompter) -> Tenant:
        if (kind := read_json(folder / "config.json").get("model_type")) not in bert.MODEL_TYPES:
            raise StartupError(f"{settings.model} is {kind}, and an embedding model must be BERT or RoBERTa.")
        recipe = self._recipe = Recipe(public_name(settings.model), folder, prompter.vocabulary, prompter.maximum + 1)

        def load_embedder(_: Settings, queue: Scheduler, wake: _Wake) -> Stepper:
            model = build_model(settings.model, folder, settings, overrides={"architectures": []})  # without a head
            return Embedder(model, self._backend, recipe, queue)

        return Tenant(load_embedder)

    def _processor(self, draft_folder: Path | None) -> "Processor":
        from warmlm.models.vision.processor import Processor

        if draft_folder and is_dflash(draft_folder):
            raise StartupError("a DFlash drafter can't draft for a model that reads images; drop --draft.")
        return Processor(self._folder, self._settings.trust_remote_code, self._settings.memory_limit)

    def _prompter(self, draft_folder: Path | None = None) -> Prompter:
        settings, folder = self._settings, self._folder
        source = find_folder(settings.tokenizer, weights=False) if settings.tokenizer else folder
        vocabulary, wrapper = load_vocabulary(
            source, folder, trust_remote_code=settings.trust_remote_code, options=settings.tokenizer_config
        )
        vocabulary.memory_limit = settings.memory_limit
        if draft_folder and not is_dflash(draft_folder):
            _check_tokenizer(settings, draft_folder, vocabulary)
        context = context_length(folder, settings.max_seq_len, settings.model_config)
        return Prompter(vocabulary, load_template(wrapper, settings.chat_template, source), context)


def _check_tokenizer(settings: Settings, draft_folder: Path, target: Vocabulary) -> None:
    draft = load_vocabulary(draft_folder, draft_folder, trust_remote_code=settings.trust_remote_code)[0]
    shorter, longer = sorted((draft, target), key=len)
    # Sizes of one family may differ in their added control tokens, and in nothing else.
    plain = set(range(len(longer))) - set(longer.added.values()) - set(shorter.added.values())
    if any(draft.bytes_of(token) != target.bytes_of(token) for token in plain):
        raise StartupError(f"--draft {settings.draft} has another tokenizer; pick a small model of the same family.")
