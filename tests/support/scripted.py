"""Makes any model say what a test wants, slowly or with a fault. All else in the engine is the real thing."""

import time

import numpy as np

from warmlm.inference.runners.plan import PlanRunner
from warmlm.inference.sampling.sampler import Sampler


class Script:
    def __init__(self, monkeypatch):
        self.tokens = []
        self.delay = 0
        self.faults = []  # raised by the next passes
        self.passes = []  # for each, the lengths of its spans
        draw, forward = Sampler.draw, PlanRunner.run

        def scripted_draw(sampler, logits, unsettled, *label):
            position = sampler._position + len(unsettled)
            if position < len(self.tokens):
                favour = np.zeros(logits.size, np.float32)
                favour[self.tokens[position]] = 1000
                logits = logits + sampler._xp.array(favour)
            return draw(sampler, logits, unsettled, *label)

        def watched_forward(runner, spans):
            time.sleep(self.delay)
            if self.faults:
                raise self.faults.pop()
            self.passes.append([len(span.tokens) for span in spans])
            return forward(runner, spans)

        monkeypatch.setattr(Sampler, "draw", scripted_draw)
        monkeypatch.setattr(PlanRunner, "run", watched_forward)

    def say(self, served, *pieces, end="<|im_end|>"):
        """Each piece is tokenised apart."""
        self.tokens = [token for piece in (*pieces, end) for token in served.prompter.vocabulary.encode(piece)]

    @property
    def computed(self):
        return sum(map(sum, self.passes))
