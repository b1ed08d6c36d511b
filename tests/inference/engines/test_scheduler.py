"""The scheduler alone. Its KV manager counts tokens and its costs are fixed, so there is no model and no tensor."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import RequestError
from warmlm.inference.engines.decode.scheduler import BatchLimits, Scheduler
from warmlm.inference.engines.decode.sequence import Sequence, SequenceKV, Status
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.events import Failure, Usage
from warmlm.inference.job_queue import JobQueue
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import GenerateRequest, Sampling

CHUNK = 8


class CountingKV:
    """Has room for `pool` tokens, and a prefix cache that keeps nothing."""

    def __init__(self, sequences, pool):
        self.sequences = sequences
        self.pool = pool

    @property
    def reserved(self):
        return sum(sequence.kv.reserved for sequence in self.sequences)

    def reserve(self, sequence):
        fits = self.reserved - sequence.kv.reserved + len(sequence.tokens) <= self.pool
        if fits:
            sequence.kv.reserved = len(sequence.tokens)
        return fits

    def refuse_if_hopeless(self):
        if not self.reserved:
            raise RequestError("too little memory", status=503)

    def start(self, sequence):
        sequence.kv.state = SimpleNamespace(length=0)
        return True

    def release(self, sequence, *, keep):
        sequence.kv.state = None
        sequence.kv.reserved = 0

    def update_budget(self):
        pass


class Bench:
    def __init__(self, pool=1000, parallel=4):
        self.queue = JobQueue(lambda: None, Metrics(), lambda: None)
        self.sequences = []
        self.kv = CountingKV(self.sequences, pool)
        costs = SimpleNamespace(
            chunk_tokens=lambda decoding, background: CHUNK, draft_lengths=lambda chances, _: [0] * len(chances)
        )
        limits = BatchLimits(parallel, CHUNK)
        self.scheduler = Scheduler(self.queue, self.sequences, self.new_sequence, self.kv, costs, Drafter(), limits)
        self.endings = {}

    @staticmethod
    def new_sequence(job, choice):
        prompt = job.prompts[0]
        sampler = SimpleNamespace(forced=())
        kv = SequenceKV(prompt.tokens, [])
        return Sequence(job, choice, prompt, list(prompt.tokens), job.request.max_tokens, sampler, None, [], kv)

    def submit(self, prompt_length, max_tokens, n=1, background=False):
        request = GenerateRequest((Prompt([1] * prompt_length),), Sampling(), max_tokens=max_tokens, n=n)
        endings = []
        job = self.queue.submit(request, endings.append, background=background)
        self.endings[job] = endings
        return job

    def step(self):
        """Schedule a batch, and do to its sequences what a forward pass would."""
        batch = self.scheduler.schedule()
        for sequence in batch.sequences:
            sequence.state.length += batch.prefills.get(sequence, 1)
            assert sequence.computed <= min(len(sequence.tokens), sequence.kv.reserved)
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(2)
                sequence.status = Status.DECODING
                sequence.job.record_token()
            if sequence.generated == sequence.limit:
                sequence.job.finish_choice()
                self.scheduler.finish(sequence)
        return batch

    def run(self):
        for _ in range(10_000):
            if not (self.step() or self.sequences or len(self.queue)):
                return
        raise AssertionError("the scheduler never ran dry")


arrivals = st.tuples(st.integers(1, 30), st.integers(1, 10), st.integers(1, 3), st.integers(0, 6), st.booleans())


@given(st.lists(arrivals, max_size=12), st.integers(40, 120), st.integers(1, 5))
def test_every_job_ends_once_and_no_limit_is_ever_passed(arrivals, pool, parallel):
    bench = Bench(pool, parallel)
    for prompt_length, max_tokens, n, steps, is_cancelled in arrivals:
        job = bench.submit(prompt_length, max_tokens, n)
        for _ in range(steps):
            batch = bench.step()
            assert sum(batch.prefills.values()) <= CHUNK and not batch.prefills.keys() & batch.decodes.keys()
            assert len(bench.sequences) <= parallel and bench.kv.reserved <= pool
            assert all(each in batch.sequences for each in bench.sequences if each.status is Status.DECODING)
        if is_cancelled and not job.ended:
            job.cancel()
    bench.run()
    for job, (ending,) in bench.endings.items():
        assert isinstance(ending, Failure if job.cancelled else Usage)
        assert job.cancelled or ending.completion_tokens == job.request.n * job.request.max_tokens


def test_a_short_prompt_gets_through_beside_a_long_one():
    bench = Bench()
    long, short = bench.submit(100 * CHUNK, 1), bench.submit(CHUNK, 1)
    bench.step()
    bench.step()
    assert (long.ended, short.ended) == (False, True)


def test_the_youngest_is_preempted_and_resumes_when_the_oldest_has_ended():
    bench = Bench(pool=30)
    oldest, youngest = bench.submit(4, 20), bench.submit(4, 20)
    while not any(sequence.status is Status.PREEMPTED for sequence in bench.sequences):
        bench.step()
    assert [sequence.job for sequence in bench.sequences if sequence.running] == [oldest]
    generated = youngest.generated
    while not oldest.ended:
        bench.step()
    assert youngest.generated == generated
    bench.run()
    assert youngest.generated == 20


def test_a_prompt_that_can_never_fit_fails_alone():
    bench = Bench(pool=30)
    huge, small = bench.submit(31, 1), bench.submit(4, 2)
    bench.run()
    assert (bench.endings[huge][0].error.status, small.generated) == (503, 2)


def test_a_request_for_many_choices_takes_turns_with_the_others():
    bench = Bench(parallel=1)
    many, single = bench.submit(2, 1, n=50), bench.submit(2, 1)
    bench.step()
    bench.step()
    assert (many.finished_choices, single.ended) == (1, True)


def test_background_work_runs_only_while_no_client_waits():
    bench = Bench()
    background = bench.submit(5 * CHUNK, 1, background=True)
    assert [sequence.job for sequence in bench.step().sequences] == [background]
    client = bench.submit(2, 3)
    while not client.ended:
        assert [sequence.job for sequence in bench.step().sequences] == [client]
    bench.run()
    assert background.ended
