"""The model types that are BERT encoders. Importing this module is cheap."""

from warmlm.models.files import Json

BERT_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")


def first_position(config: Json) -> int:
    """Return the position of an encoder's first token. RoBERTa and its kin count from past the padding token's id."""
    return 0 if config["model_type"] == "bert" else int(config.get("pad_token_id", 1)) + 1
