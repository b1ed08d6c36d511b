"""Loads a model as the server does, and runs it on stock MLX."""

import json

import mlx.core as mx

from support.seeded import TOKENS
from warmlm.kernels import hooks
from warmlm.models.load import load_model
from warmlm.models.store.resolver import open_model
from warmlm.settings import Settings


def loaded(name, **options):
    settings = Settings(model=str(name), **options)
    return load_model(open_model(settings), settings)


def last_logits(model):
    with hooks.building(mx.cpu, {}):
        return model(mx.array([TOKENS]))[0, -1, :24].tolist()


def change_json(path, **changes):
    """A value of None removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))
