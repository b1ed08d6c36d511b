"""Makes any model say what a test wants, slowly or with a fault. All else in the engine is the real thing."""

import time
from unittest import mock

import numpy as np

from warmlm.inference.engines.decode.executor import Executor


class Script:
    def __init__(self, monkeypatch):
        self.tokens = []
        self.delay = 0
        self.faults = []  # raised by the next passes
        self.passes = []  # for each, the lengths of its spans
        run_batch = Executor.run

        def run_scripted(executor, batch):
            runner = executor.runner
            prompt_lengths = {sequence.state: len(sequence.prompt.tokens) for sequence in batch.sequences}
            forward = runner.run
            with mock.patch.object(runner, "run", lambda spans: self._pass(forward, runner.xp, spans, prompt_lengths)):
                return run_batch(executor, batch)

        monkeypatch.setattr(Executor, "run", run_scripted)

    def say(self, served, *pieces, end="<|im_end|>"):
        """Each piece is tokenised apart."""
        self.tokens = [token for piece in (*pieces, end) for token in served.prompter.vocabulary.encode(piece)]

    @property
    def computed(self):
        return sum(map(sum, self.passes))

    def _pass(self, forward, xp, spans, prompt_lengths):
        time.sleep(self.delay)
        if self.faults:
            raise self.faults.pop()
        self.passes.append([len(span.tokens) for span in spans])
        outputs = forward(spans)
        if not self.tokens:
            return outputs
        return [
            logits + xp.array(self._favour(logits.shape, span.state.length - prompt_lengths[span.state], span.depths))
            for span, logits in zip(spans, outputs, strict=True)
        ]

    def _favour(self, shape, last_place, depths):
        """Return what to add to logits whose last row would predict this place in the reply, in a chain."""
        favour = np.zeros(shape, np.float32)
        for row in range(shape[0]):
            place = last_place - (shape[0] - 1) + (depths[row] if depths else row)
            if 0 <= place < len(self.tokens):
                favour[row, self.tokens[place]] = 1000
        return favour
