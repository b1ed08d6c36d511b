"""Picks the class that implements a model: one of ours, or one of mlx-lm's."""

from mlx_lm.utils import _get_classes as mlx_lm_classes

from warmlm.models.config import BERT_TYPES
from warmlm.models.families.bert import Bert, MaskedBert
from warmlm.models.families.dflash import DFlash, DFlashConfig
from warmlm.models.families.layers import Config
from warmlm.models.families.llada import LLaDA
from warmlm.models.files import Json
from warmlm.models.kinds import Kind

# The families that mlx-lm lacks, by model type and job. Each class is built from a `Config`.
_OWN_FAMILIES: dict[tuple[str, Kind], type] = {
    **{(name, Kind.EMBEDDER): Bert for name in BERT_TYPES},
    **{(name, Kind.DIFFUSION): MaskedBert for name in BERT_TYPES},
    ("llada", Kind.DIFFUSION): LLaDA,
}


def classes_for(config: Json, kind: Kind) -> tuple[type, type]:
    """Return the model's class, and the class whose `from_dict` makes its argument."""
    if kind is Kind.DRAFTER:
        return DFlash, DFlashConfig
    own = _OWN_FAMILIES.get((config["model_type"], kind))
    if own:
        return own, Config
    model_class, args_class = mlx_lm_classes(config)
    return model_class, args_class
