"""An engine that the test steps itself, on its own thread."""

import os
from pathlib import Path
from unittest import mock

import pytest

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.prompt import Prompt
from warmlm.inference.events import Failure, Text, Usage
from warmlm.inference.loading import load
from warmlm.inference.request import GenerateRequest, Sampling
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


def backend(name):
    with mock.patch.dict(os.environ, WARMLM_KERNELS=name):
        return choose_backend("cpu")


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
    def __init__(self, folder, kernels=BACKENDS[0], **settings):
        settings = {
            "cache_disk": 0,
            "draft": "none",
            "threads": 2,
            "cache_dir": Path(os.environ["WARMLM_CACHE_DIR"]),
            **settings,
        }
        self.served = load(Settings(model=str(folder), **settings), folder, backend(kernels))
        self.engine = self.served.local.engine
        self.cache = self.engine.store.cache

    def prompt(self, *turns, system=None):
        messages = [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(turns)]
        return self.served.prompter.chat(Conversation((*([Message("system", system)] if system else []), *messages)))

    def submit(self, prompt, max_tokens=8, sampling=None, **options):
        prompt = prompt if isinstance(prompt, Prompt) else self.served.prompter.text(prompt)
        options = {"top_logprobs": 3, "ignore_eos": True, **options}
        reply = Reply()
        request = GenerateRequest((prompt,), sampling or Sampling(temperature=0), max_tokens=max_tokens, **options)
        reply.job = self.served.submit(request, reply.events.append)
        return reply

    def finish(self, *replies):
        for _ in range(200_000):
            if not self.engine.step() and all(reply.ended for reply in replies):
                return replies[0]
        raise AssertionError("the engine never finished")

    def run(self, *arguments, **options):
        return self.finish(self.submit(*arguments, **options))

    def close(self):
        self.served.engine.stop()
        self.served.engine.run()


def assert_same(a, b, exact):
    """Bit for bit on our kernels. Stock MLX sums in an order that depends on the shapes."""
    assert a.tokens == b.tokens
    if exact:
        assert a.logprobs == b.logprobs
    else:
        assert [each.value for each in a.logprobs] == pytest.approx([each.value for each in b.logprobs], abs=1e-4)
