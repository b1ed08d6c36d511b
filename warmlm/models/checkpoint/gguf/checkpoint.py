"""A checkpoint in a GGUF file, or in the parts of a split one."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import ReadOptions, do_nothing
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.files import fingerprint, sample
from warmlm.models.checkpoint.gguf import compat, encoders, metadata
from warmlm.models.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from warmlm.models.checkpoint.gguf.header import TensorInfo, read_header
from warmlm.models.checkpoint.gguf.names import HELPER_ARCHITECTURES, bits_of, parts_of
from warmlm.models.checkpoint.kinds import Kind, is_encoder, kind_of
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.stamp import Stamp

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

_FLOAT_TYPES = ("F32", "F16", "BF16")
_MAX_SIZE = 2**31  # MLX counts along an axis in 32 bits


class GGUFCheckpoint:
    format = "gguf"
    reads_lazily = False

    def __init__(
        self, name: str, path: Path, overrides: Mapping[str, object] | None = None, modelfile: Modelfile | None = None
    ) -> None:
        """A model in Ollama's store has a `modelfile`."""
        self.name = name
        self.modelfile = modelfile or Modelfile()
        self._parts = [path.with_name(part) for part in parts_of(path.name)]
        self.path = self._parts[0]
        self.stamp = Stamp(name, *self._parts)
        with self._explained():
            self.source = compat.standard_source(*self._read_headers())
            self._metadata = self.source.metadata
            if not self.modelfile.template and compat.SPARE_TEMPLATE in self._metadata:
                self._metadata.setdefault("tokenizer.chat_template", self._metadata[compat.SPARE_TEMPLATE])
            self._architecture = architecture_of(self.source)
            generation = metadata.generation_config(self._metadata) | self.modelfile.generation
            stated_in = f"the Modelfile of {name}" if modelfile else name
            self.config = ModelConfig(self._stated_config(), generation, overrides or {}, stated_in)

    @property
    def kind(self) -> Kind:
        embeds = "pooling_mode" in self.config.stated
        return kind_of(self.name, self.config, ["Pooling"] if embeds else [])

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.source.tensors.values())

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.source.tensors.values())

    def fingerprint(self) -> bytes:
        with self.stamp.verified():
            return b"".join(map(fingerprint, self._parts))

    def contents_digest(self) -> str:
        return hashlib.sha256(b"".join(map(sample, self._parts))).hexdigest()

    def tensors(self) -> dict[str, "mx.array"]:
        """Return only an embedder's dense layers. A draft head or a vision encoder in the file is not used."""
        from warmlm.models.checkpoint.gguf.tensors import Tensor, load

        dense = [info for name, info in self.source.tensors.items() if name.startswith(encoders.DENSE_PREFIX)]
        with self._explained():
            read = [load(Tensor.in_file(info).floats(), lambda rows: {"": rows}, do_nothing)[""] for info in dense]
        return {info.name: array for info, array in zip(dense, read, strict=True)}

    def tokenizer_files(self) -> dict[str, bytes]:
        from warmlm.models.checkpoint.gguf.tokenizer import tokenizer_files

        with self._explained():
            return tokenizer_files(self._metadata, for_encoder=is_encoder(self.config))

    def tokenizer_digest(self) -> bytes:
        """Return bytes that change when `tokenizer_files` does, without building those."""
        return self._header_digests + bytes([bool(self.modelfile.template), is_encoder(self.config)])

    def read_model(self, options: ReadOptions) -> "nn.Module":
        from warmlm.models.checkpoint.gguf.model import Builder

        with self._explained():
            return Builder(self._architecture, self.source, self.config.values, options).read()

    def _read_headers(self) -> tuple[JsonObject, dict[str, TensorInfo]]:
        for part in self._parts:
            if not part.is_file():
                raise ValueError(f"the file {part.name} is missing")
        headers = [read_header(part) for part in self._parts]
        first = headers[0].metadata
        self._header_digests = b"".join(header.digest for header in headers)
        if (first.get("split.count") or 1) != len(headers):
            raise ValueError(
                f"it has {first.get('split.count')} parts, whose names must end as in -00001-of-00002.gguf"
            )
        return first, {tensor.name: tensor for header in headers for tensor in header.tensors}

    def _stated_config(self) -> JsonObject:
        source = self.source
        # A size that no tensor backs could make the model's own code allocate without bound.
        longest_axis = max(size for tensor in source.tensors.values() for size in tensor.shape)
        for key, value in source.keys.items():
            largest = _MAX_SIZE if key.endswith(("context_length", "sliding_window")) else max(longest_axis, 2**16)
            numbers = value if isinstance(value, list) else [value]
            if any(isinstance(each, int) and each > largest for each in numbers):
                raise ValueError(f"its {key[:100]!r} is too large to be true")
        config = {"model_type": self._architecture.model_type, **metadata.common_config(source)}
        if self._architecture.rule:
            self._architecture.rule(source, config)
        return config | encoders.job_config(source) | self._quantization()

    def _quantization(self) -> JsonObject:
        """Describe the quantised type that holds the most bytes."""
        sizes: Counter[str] = Counter()
        for tensor in self.source.tensors.values():
            if tensor.type not in _FLOAT_TYPES:
                sizes[tensor.type] += tensor.nbytes
        if not sizes:
            return {}
        main_type = sizes.most_common(1)[0][0]
        return {"quantization": {"bits": bits_of(main_type) or 0, "mode": main_type}}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn what a file's contents make go wrong into one sentence. Any of its values may have any type."""
        try:
            yield
        except StartupError:
            raise
        except KeyError as error:
            raise StartupError(f"can't load {self.name}: it lacks {one_line(error)}.") from None
        except Exception as error:
            raise StartupError(f"can't load {self.name}: {one_line(error)}.") from None


def architecture_of(source: metadata.Source) -> Architecture:
    """Return how the file's model is built. Raise `ValueError` if it is no model, or of a family that we lack."""
    if source.metadata.get("general.type") == "adapter":
        raise ValueError("it is an adapter, and --adapter takes the folders of mlx-lm and PEFT")
    layer_names = [name for name in source.tensors if name.startswith("blk.")]
    has_only_head = layer_names and not any(name.startswith("blk.0.") for name in layer_names)
    if source.architecture in HELPER_ARCHITECTURES or has_only_head:
        helper = HELPER_ARCHITECTURES.get(source.architecture, "a draft head")
        raise ValueError(f"it is {helper} for another model; give that model's own file")
    if source.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"its architecture is {source.architecture[:30]!r}, and the GGUF ones here are {known}")
    return ARCHITECTURES[source.architecture]
