"""Describes Idefics3 and SmolVLM, which cut a picture into square tiles and add a small copy of the whole."""

from functools import cached_property

import mlx.core as mx
from mlx import nn
from PIL import Image
from tokenizers import Tokenizer

from warmlm.models.checkpoint.files import read_file
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.vision.families.siglip import Siglip, cut_patches
from warmlm.models.vision.family import Config, Family, Prepared, Tile

_BORDER = "<fake_token_around_image>"
_PLACEHOLDER = "<image>"


class Idefics3(Family):
    prefixes = (("vision_model.", "tower."), ("connector.modality_projection.proj.", "projection."))

    def __init__(self, checkpoint: FolderCheckpoint, config: Config) -> None:
        super().__init__(checkpoint, config)
        is_smolvlm = self.config.model_type == "smolvlm"
        self.processor_class = "SmolVLMImageProcessorPil" if is_smolvlm else "Idefics3ImageProcessorPil"
        self.placeholder = self.config.image_token_id

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_buffer(read_file(self.checkpoint.path / "tokenizer.json"))
        tokenizer.no_truncation()
        return tokenizer

    def prepare(self, picture: Image.Image, low_detail: bool) -> Prepared:
        options = {"do_image_splitting": False} if low_detail else {}
        output = self._process([picture], return_row_col_info=True, **options)
        tiles = [cut_patches(pixels, self.config.vision_config.patch_size) for pixels in output["pixel_values"][0]]
        placeholders = _PLACEHOLDER * (len(tiles[0].patches) // self.config.scale_factor**2)
        lines = [
            "".join(
                f"{_BORDER}<row_{row + 1}_col_{column + 1}>{placeholders}" for column in range(output["cols"][0][0])
            )
            for row in range(output["rows"][0][0])
        ]
        whole = f"{_BORDER}<global-img>{placeholders}{_BORDER}"
        text = "\n".join([*lines, "", whole]) if lines else whole
        return Prepared(tiles, self._tokenizer.encode(text, add_special_tokens=False).ids)

    def new_encoder(self) -> nn.Module:
        return _Encoder(self.config)


class _Encoder(nn.Module):
    """Joins each square of patches into one embedding, which is called a pixel shuffle."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._side = config.scale_factor
        self.tower = Siglip(config.vision_config)
        joined_width = config.vision_config.hidden_size * self._side**2
        self.projection = nn.Linear(joined_width, config.text_config.hidden_size, bias=False)

    def __call__(self, tile: Tile) -> mx.array:
        side = self._side
        squares = self.tower(tile).reshape(tile.rows // side, side, tile.columns // side, -1).swapaxes(1, 2)
        embeddings: mx.array = self.projection(squares.reshape(len(tile.patches) // side**2, -1))
        return embeddings
