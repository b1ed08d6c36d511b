"""This module has moved."""


def Status(catalog, settings):
    return settings
