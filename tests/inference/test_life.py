"""A model's whole life, as a seeded mix of requests, cancels, unloads, pulls, removals and changes to its files."""

import gc
import itertools
import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.engines import Driven
from support.hub import local_hub
from support.servers import CHAT, in_process, user, wait_until
from support.tiny import CHATML

from warmlm import machine
from warmlm.inference import catalog, manager
from warmlm.inference.engines.decode.parts import warm_up
from warmlm.inference.loaders.base import Loader
from warmlm.models.store.inventory import disk_usage

# A version is one of two files for each of these, and each of the eight versions gives another answer.
FILES = ("model.safetensors", "config.json", "tokenizer_config.json")
VERSIONS = list(itertools.product((0, 1), repeat=len(FILES)))
FOLDERS = ("a", "b")
PULLED = "owner/pulled"
ASK = {"messages": [user("Name three colours.")], "max_tokens": 12, "temperature": 0, "ignore_eos": True}

names = st.sampled_from([*FOLDERS, PULLED])
versions = st.sampled_from(VERSIONS)


def answer(client, name):
    """The log-probabilities of a greedy reply, or the status of a refusal."""
    response = client.send("POST", CHAT, {**ASK, "model": name, "logprobs": True})
    if response.status != 200:
        return response.status
    return tuple(round(each["logprob"], 3) for each in json.loads(response.data)["choices"][0]["logprobs"]["content"])


def write_version(folder, version, sources):
    """Put a whole version in the folder's place."""
    fresh = shutil.copytree(sources[0], folder.parent / ".fresh")
    for name, source in zip(FILES, version, strict=True):
        shutil.copyfile(sources[source] / name, fresh / name)
    remove(folder)
    fresh.rename(folder)


def remove(folder):
    if folder.exists():
        shutil.rmtree(folder.rename(folder.parent / ".old"))


@pytest.fixture
def sources(tiny):
    return tiny(), tiny(seed=1, rope_theta=20.0, template="Be brief. " + CHATML)


@pytest.fixture
def answers(sources, tmp_path):
    for index, version in enumerate(VERSIONS):
        write_version(tmp_path / "all" / str(index), version, sources)
    with in_process("", models_dir=tmp_path / "all") as client:
        found = {version: answer(client, str(index)) for index, version in enumerate(VERSIONS)}
    assert len(set(found.values())) == len(VERSIONS)
    return found


def test_every_reply_is_one_whole_versions_and_all_memory_comes_back(sources, answers, monkeypatch, tmp_path_factory):
    probe = Driven(sources[0])
    runner = probe.engine.runner
    room = probe.handle.memory.weights + runner.footprint(warm_up(runner)[0]).of(600)
    assert room < 3 * probe.handle.memory.weights  # so the three models have to make room for each other
    # A manager of its own, whose budget has nothing in it but the models.
    monkeypatch.setattr(manager, "_shared", None)
    monkeypatch.setattr(manager, "_users", 0)
    monkeypatch.setattr(manager, "usable_memory", lambda limit: room)
    monkeypatch.setattr(manager, "release_memory", lambda: None)  # collecting is slow
    monkeypatch.setattr(machine, "own_bytes", lambda: 1)
    monkeypatch.setattr("warmlm.inference.loaders.base._TOKENIZER_BYTES", 0)
    monkeypatch.setattr(catalog, "_RESCAN_SECONDS", 0)
    prompters = weakref.WeakSet()
    read_prompter = Loader._read_prompter

    def read_and_watch(loader):
        prompters.add(prompter := read_prompter(loader))
        return prompter

    monkeypatch.setattr(Loader, "_read_prompter", read_and_watch)

    class Life(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.root = tmp_path_factory.mktemp("life")
            (self.root / "models").mkdir()
            self.stack = ExitStack()
            self.hub = self.stack.enter_context(local_hub(monkeypatch, self.root / "hub"))
            options = {"allow_pull": True, "max_seq_len": 300, "cache_disk": 2**24, "cache_dir": self.root / "cache"}
            self.client = self.stack.enter_context(in_process("", models_dir=self.root / "models", **options))
            self.pool = self.stack.enter_context(ThreadPoolExecutor(8))
            self.on_disk = dict.fromkeys([*FOLDERS, PULLED])
            self.ever = {name: set() for name in self.on_disk}
            self.pending = []  # the name, the future, and the versions that the name has had meanwhile

        @initialize()
        def stock(self):
            for name in FOLDERS:
                self.replace_folder(name, VERSIONS[0])

        def note(self, name, version):
            self.on_disk[name] = version
            self.ever[name].add(version)
            for asked, _, possible in self.pending:
                if asked == name:
                    possible.add(version)

        def right_answers(self, name, possible):
            """A model whose files are gone is refused, unless it is still loaded."""
            if None in possible:
                return {400, 404, 503} | {answers[version] for version in self.ever[name] if version}
            # Files that change under a load, or are away for an instant, may fail it.
            return {answers[version] for version in possible} | ({400, 404, 503} if len(possible) > 1 else set())

        @rule(name=names)
        def ask(self, name):
            assert answer(self.client, name) in self.right_answers(name, {self.on_disk[name]})

        @rule(name=names)
        def ask_and_go_on(self, name):
            self.pending.append((name, self.pool.submit(answer, self.client, name), {self.on_disk[name]}))

        @rule(name=names, reads_first=st.booleans())
        def ask_and_leave(self, name, reads_first):
            body = json.dumps({**ASK, "model": name, "max_tokens": 200, "stream": True})
            with self.client.connect() as link:
                link.sendall(
                    f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )
                if reads_first:
                    assert link.recv(1)

        @rule(name=names, keep_alive=st.sampled_from([0, -1]))
        def load_or_unload(self, name, keep_alive):
            status = self.client.send("POST", "/api/generate", {"model": name, "keep_alive": keep_alive}).status
            assert status == 200 or not self.on_disk[name]

        @rule(name=st.sampled_from(FOLDERS), version=versions)
        def replace_folder(self, name, version):
            if self.on_disk[name] == version:
                return
            write_version(self.root / "models" / name, version, sources)
            self.note(name, version)

        @rule(name=st.sampled_from(FOLDERS), index=st.integers(0, len(FILES) - 1))
        def replace_one_file(self, name, index):
            if not self.on_disk[name]:
                return
            version = tuple(source ^ (place == index) for place, source in enumerate(self.on_disk[name]))
            fresh = shutil.copyfile(sources[version[index]] / FILES[index], self.root / "fresh")
            os.replace(fresh, self.root / "models" / name / FILES[index])
            self.note(name, version)

        @rule(version=versions)
        def pull(self, version):
            self.hub.repos[PULLED] = self.root / "published"
            write_version(self.hub.repos[PULLED], version, sources)
            self.client.post("/api/pull", model=PULLED, stream=False)
            self.note(PULLED, version)

        @rule(name=names)
        def delete(self, name):
            if name in FOLDERS:
                remove(self.root / "models" / name)
            else:
                status = self.client.send("DELETE", "/api/delete", {"model": name}).status
                assert status == (200 if self.on_disk[name] else 404)
                assert PULLED not in [model.name for model in disk_usage(self.root / "cache")]
            self.note(name, None)

        @invariant()
        def whole_models_are_listed_and_the_budget_holds(self):
            listed = {model["id"] for model in self.client.get("/v1/models")["data"]}
            assert listed >= {name for name, version in self.on_disk.items() if version}
            assert sum(model.weights for model in list(manager._shared.budget.models)) <= room

        def teardown(self):
            with self.stack:
                for name, future, possible in self.pending:
                    assert future.result() in self.right_answers(name, possible)

                def all_is_given_back():
                    for handle in self.client.catalog.handles:
                        handle.set_keep_alive(0)
                    gc.collect()
                    is_queue_empty = not any(self.client.get("/metrics")["queue"].values())
                    return is_queue_empty and not manager._shared.budget.models and not prompters

                wait_until(all_is_given_back)
                assert self.client.get("/health")["status"] == "ok"

    run_state_machine_as_test(Life, settings=settings(max_examples=6, stateful_step_count=50, phases=[Phase.generate]))
