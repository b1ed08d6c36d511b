"""Puts an engine together from the settings. It runs on the inference thread."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from warmlm.chat.prompt import Prompter
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import StartupError
from warmlm.inference.constraint import Grammars
from warmlm.inference.engine import Engine
from warmlm.inference.host import Served
from warmlm.inference.hub import find_folder
from warmlm.inference.outside import OutsideEngine
from warmlm.inference.request import Sampling
from warmlm.inference.residence import Residence
from warmlm.inference.resident import load_resident
from warmlm.inference.tokenizer import context_length, load_template, load_vocabulary, sampling_defaults
from warmlm.inference.weights import is_dflash, quantized_bits
from warmlm.kernels.backend import Backend
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_QUICK_WEIGHTS_BYTES = 2**30  # these load while the tokenizer does


def load(settings: Settings, folder: Path, backend: Backend) -> Served:
    if settings.quantize and quantized_bits(folder) not in (None, settings.quantize):
        raise StartupError(f"{settings.model} is quantised already; drop --quantize, or give the unquantised model.")
    if is_dflash(folder):
        raise StartupError(f"{settings.model} is a drafter; pass it as --draft, beside the model that it was made for.")
    if backend.advice:
        log.warning("running on stock MLX, which is many times slower: %s", backend.advice)
    draft_folder = None if settings.draft in ("lookup", "none") else find_folder(settings.draft)
    with ThreadPoolExecutor(1, "warmlm-tokenizer") as pool:
        reading = pool.submit(_prompter, settings, folder, draft_folder)
        if sum(path.stat().st_size for path in folder.glob("*.safetensors")) > _QUICK_WEIGHTS_BYTES:
            reading.result()  # a bad tokenizer or template is reported before the long wait
        residence = Residence(
            partial(load_resident, folder=folder, draft_folder=draft_folder, backend=backend),
            lambda resident, scheduler, wake: Engine(resident, scheduler, wake, reading.result()),
            settings,
        )
    prompter, vocabulary = reading.result(), reading.result().vocabulary
    width, drafter = residence.engine.runner.width, residence.engine.drafter
    flags: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p, "seed": settings.seed}
    return Served(
        name=settings.model_name,
        engine=residence,
        prompter=prompter,
        grammars=Grammars(vocabulary, width),
        defaults=replace(sampling_defaults(folder), **{name: each for name, each in flags.items() if each is not None}),
        token_count=min(len(vocabulary), width),
        kernels=backend.name,
        mode=drafter.mode if drafter else "baseline",
    )


def load_outside(settings: Settings, folder: Path, path: Path) -> Served:
    unused = {
        "--adapter": settings.adapter,
        "--quantize": settings.quantize,
        "--draft": settings.draft not in ("lookup", "none"),
        "--temperature": settings.temperature,
        "--idle-unload": settings.idle_unload,
    }
    if flag := next((flag for flag, given in unused.items() if given), None):
        raise StartupError(f"{flag} can't apply to an outside engine; drop it, or --sock.")
    prompter = _prompter(settings, folder)
    vocabulary = prompter.vocabulary
    return Served(
        name=settings.model_name,
        engine=OutsideEngine(path, vocabulary, prompter.maximum + 1, settings.request_timeout),
        prompter=prompter,
        grammars=Grammars(vocabulary, len(vocabulary)),
        defaults=Sampling(temperature=0),
        token_count=len(vocabulary),
        kernels=None,
        mode="socket",
    )


def _prompter(settings: Settings, folder: Path, draft_folder: Path | None = None) -> Prompter:
    source = find_folder(settings.tokenizer, weights=False) if settings.tokenizer else folder
    vocabulary, wrapper = load_vocabulary(
        source, folder, trust_remote_code=settings.trust_remote_code, options=settings.tokenizer_config
    )
    if draft_folder and not is_dflash(draft_folder):
        _check_tokenizer(settings, draft_folder, vocabulary)
    context = context_length(folder, settings.max_seq_len, settings.model_config)
    return Prompter(vocabulary, load_template(wrapper, settings.chat_template), context)


def _check_tokenizer(settings: Settings, draft_folder: Path, target: Vocabulary) -> None:
    draft = load_vocabulary(draft_folder, draft_folder, trust_remote_code=settings.trust_remote_code)[0]
    shorter, longer = sorted((draft, target), key=len)
    # Sizes of one family may differ in their added control tokens, and in nothing else.
    plain = set(range(len(longer))) - set(longer.added.values()) - set(shorter.added.values())
    if any(draft.bytes_of(token) != target.bytes_of(token) for token in plain):
        raise StartupError(f"--draft {settings.draft} has another tokenizer; pick a small model of the same family.")
