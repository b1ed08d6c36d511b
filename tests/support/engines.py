"""An engine that the test steps itself, on its own thread."""

import os
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.events import Failure, Text, Usage
from warmlm.inference.manager import ModelManager
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import GenerateRequest, Sampling
from warmlm.inference.spec import named_specs
from warmlm.kernels.backend import KernelsUnavailable, choose_backend, native
from warmlm.settings import Settings


def _tiers():
    try:
        return [tier.name for tier in native().tiers()]
    except KernelsUnavailable:
        return []


TIERS = _tiers()
BACKENDS = [*TIERS[:1], "stock"]
needs_kernels = pytest.mark.skipif(not TIERS, reason="the CPU kernels are not built")


def _device_of(kernels):
    """Stock MLX runs on the GPU where there is one, so that the same tests cover Metal and CUDA."""
    return "auto" if kernels == "stock" else "cpu"


def backend(name):
    with mock.patch.dict(os.environ, WARMLM_KERNELS=name):
        return choose_backend(_device_of(name))


class Reply:
    def __init__(self):
        self.events = []

    @property
    def ended(self):
        return bool(self.events) and isinstance(self.events[-1], Usage | Failure)

    @property
    def usage(self):
        assert isinstance(self.events[-1], Usage), self.events[-1]
        return self.events[-1]

    def text(self, choice=0):
        return "".join(event.text for event in self.events if isinstance(event, Text) and event.choice == choice)

    @property
    def logprobs(self):
        return [logprob for event in self.events if isinstance(event, Text) for logprob in event.logprobs]

    @property
    def tokens(self):
        return [logprob.token for logprob in self.logprobs]


class Driven:
    """A model under a manager whose thread never starts. Pass `manager` to share one between models."""

    def __init__(self, folder, kernels=BACKENDS[0], *, manager=None, evictable=False, **settings):
        settings = {"cache_disk": 0, "draft": "none", "threads": 2, **settings}
        if "cache_dir" not in settings:
            settings["cache_dir"] = Path(os.environ["WARMLM_CACHE_DIR"])
        settings = Settings(model=str(folder), **{"device": _device_of(kernels), **settings})
        spec = replace(named_specs(settings)[0], one_of_several=evictable)
        self.manager = manager or ModelManager()
        self.handle = self.manager.add(spec, Metrics())
        self.handle.opened = spec.open(download=True)
        self.manager.loop.run_calls()
        with mock.patch.dict(os.environ, WARMLM_KERNELS=kernels), self.handle.lease() as lease:
            self.manager.turn()
            lease.model.result(timeout=0)

    @property
    def served(self):
        return self.handle.model

    @property
    def loaded(self):
        return self.served is not None

    @property
    def engine(self):
        return self.handle.engine

    @property
    def cache(self):
        return self.engine.store.cache

    def prompt(self, *turns, system=None):
        messages = [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(turns)]
        return self.served.prompter.chat(Conversation((*([Message("system", system)] if system else []), *messages)))

    def submit(self, prompt, max_tokens=8, sampling=None, adapter=0, **options):
        """Submit as a dialect does: at once if the model is loaded, and otherwise when the manager has loaded it."""
        options = {"top_logprobs": 3, "ignore_eos": True, **options}
        reply = Reply()
        reply.lease = self.handle.lease()

        def submit(_=None):
            with reply.lease:
                model = replace(reply.lease.result(), adapter=adapter)
                prompts = (prompt if isinstance(prompt, Prompt) else model.prompter.text(prompt),)
                request = GenerateRequest(
                    prompts, sampling or Sampling(temperature=0), max_tokens=max_tokens, **options
                )
                reply.job = model.submit(request, reply.events.append)

        if reply.lease.model.done():
            submit()
        else:
            reply.lease.model.add_done_callback(submit)
        return reply

    def finish(self, *replies):
        for _ in range(200_000):
            if not self.engine.step() and all(reply.ended for reply in replies):
                return replies[0]
        raise AssertionError("the engine never finished")

    def run(self, *arguments, **options):
        return self.finish(self.submit(*arguments, **options))

    def close(self):
        removed = self.manager.remove(self.handle)
        self.manager.loop.run_calls()
        removed.result()
        wait(self.manager.flushing)


def assert_same(a, b, exact):
    """Bit for bit on our kernels. Stock MLX sums in an order that depends on the shapes."""
    assert a.tokens == b.tokens
    if exact:
        assert a.logprobs == b.logprobs
    else:
        assert [each.value for each in a.logprobs] == pytest.approx([each.value for each in b.logprobs], abs=1e-4)
