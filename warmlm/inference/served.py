"""A model, as the dialects see it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from warmlm.chat.prompt import Prompter
from warmlm.inference.events import Sink
from warmlm.inference.request import Request, Sampling
from warmlm.settings import Settings

if TYPE_CHECKING:
    from warmlm.inference.generator import Generator, Problem
    from warmlm.inference.job import Job
    from warmlm.inference.residence import Residence
    from warmlm.inference.sampling.grammar import Grammars
    from warmlm.models.embedding import Recipe
    from warmlm.models.vision.processor import Processor


@dataclass(frozen=True)
class ServedModel:
    """A loaded model, as the dialects see it."""

    name: str
    engine: "Generator"
    prompter: Prompter
    grammars: "Grammars"
    defaults: Sampling
    token_count: int  # ids below this are valid
    kernels: str | None
    mode: str
    why_no_images: str = "this model reads only text"
    images: "Processor | None" = None
    embedding: "Recipe | None" = None
    generates: bool = True  # not an embedding model that is served alone

    @property
    def local(self) -> "Residence":
        """The engine, for a caller that knows it to be ours."""
        return cast("Residence", self.engine)

    @property
    def runner(self) -> str | None:
        """The forward path, as /health gives it: "plan", "graph" or "remote". None with an outside engine."""
        runner = getattr(getattr(self.engine, "_engine", None), "runner", None)
        if self.mode == "socket":
            return None
        return "remote" if self.local._settings.workers else "plan" if getattr(runner, "plan", None) else "graph"

    @property
    def capabilities(self) -> tuple[str, ...]:
        """As /v1/models lists them."""
        if not self.generates:
            return ("embeddings",)
        able = {
            "structured_output": self.mode not in ("diffusion", "socket"),
            "vision": self.images is not None,
            "diffusion": self.mode == "diffusion",
        }
        return ("chat", "completions", "tools", *filter(able.get, able))

    @property
    def loaded(self) -> bool:
        return self.engine.loaded

    @property
    def problem(self) -> "Problem | None":
        return self.engine.problem

    @property
    def weight_bytes(self) -> int:
        return self.local.engine.runner.weight_bytes

    def stats(self) -> dict[str, int]:
        return self.engine.figures()

    def submit(self, request: Request, sink: Sink) -> "Job":
        return self.engine.submit(request, sink)

    def configure_disk(self, settings: Settings) -> int:
        return self.local.configure_disk(settings)
