"""Puts the tokens that stand for images into a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from warmlm.chat.messages import Image
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError


@dataclass(frozen=True)
class Placed:
    image: Image
    start: int  # of its tokens in the prompt

    @cached_property
    def places(self) -> list[int]:
        """The positions of the image's placeholders in the prompt."""
        return [self.start + index for index, token in enumerate(self.image.tokens) if token == self.image.placeholder]


def with_margins(vocabulary: Vocabulary, text: str, images: Sequence[Image]) -> str:
    """Puts the text that the image processor wants around each image's marker."""
    if not images or not images[0].margin:
        return text
    label = vocabulary.label_of(_marker_of(images[0]))
    return text.replace(label, images[0].margin + label + images[0].margin)


def with_images(
    vocabulary: Vocabulary, tokens: list[int], images: Sequence[Image], param: str
) -> tuple[list[int], tuple[Placed, ...]]:
    """Replaces each image's marker with the tokens that stand for it."""
    marker = _marker_of(images[0])
    marks = [index for index, token in enumerate(tokens) if token == marker]
    if len(marks) != len(images):
        label = vocabulary.label_of(marker)
        message = f"the prompt must have {label} once for each image: {len(images)}, not {len(marks)}"
        raise RequestError(message, param)
    expanded = tokens[: marks[0]]
    placed = []
    for image, mark, end in zip(images, marks, [*marks[1:], len(tokens)], strict=True):
        placed.append(Placed(image, len(expanded)))
        expanded += [*image.tokens, *tokens[mark + 1 : end]]
    return expanded, tuple(placed)


def _marker_of(image: Image) -> int:
    return image.placeholder if image.marker is None else image.marker
