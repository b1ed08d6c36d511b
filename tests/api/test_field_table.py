"""The table of fields, against the vendors' SDKs and against the server."""

import importlib
import typing

import pytest
import typing_extensions
from support.servers import CHAT, user

from warmlm.api.parse.field_rules import undated
from warmlm.api.parse.field_table import TABLE, unknown_fields

SDK_TYPES = [
    ("chat", "openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming"),
    ("completions", "openai.types.completion_create_params", "CompletionCreateParamsStreaming"),
    ("responses", "openai.types.responses.response_create_params", "ResponseCreateParamsStreaming"),
    ("responses", "openai.types.responses.input_token_count_params", "InputTokenCountParams"),
    ("embeddings", "openai.types.embedding_create_params", "EmbeddingCreateParams"),
    ("messages", "anthropic.types.message_create_params", "MessageCreateParamsStreaming"),
    ("messages", "anthropic.types.beta.message_create_params", "MessageCreateParamsStreaming"),
    ("messages", "anthropic.types.beta.message_count_tokens_params", "MessageCountTokensParams"),
]
ROUTES = {
    "chat": (CHAT, {"messages": [user("Hi")], "max_tokens": 1}),
    "completions": ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
    "responses": ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
    "messages": ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 1}),
    "infill": ("/infill", {"input_prefix": "a", "input_suffix": "b", "n_predict": 1}),
}


def leaves_of(annotation):
    """Yields the types in an annotation, looking through unions, lists and `Required`."""
    arguments = typing.get_args(annotation)
    if not arguments or typing.get_origin(annotation) is typing.Literal:
        yield annotation
    else:
        for argument in arguments:
            yield from leaves_of(argument)


def paths_without_a_rule(rules, typed_dict, parent=""):
    hints = typing.get_type_hints(typed_dict)
    kinds = [kind for leaf in leaves_of(hints.pop("type", None)) for kind in typing.get_args(leaf)]
    if kinds and any(path.startswith(f"{parent}=") for path in rules):
        paths = [f"{parent}={undated(kind)}" for kind in kinds]
        yield from (path for path in paths if path not in rules)
        if all(path not in rules or rules[path].whole for path in paths):
            return
    for name, annotation in hints.items():
        path = f"{parent}.{name}" if parent else name
        rule = rules.get(path) or rules.get(f"*.{name}")
        if rule is None:
            yield path
        elif not rule.whole:
            for member in filter(typing_extensions.is_typeddict, leaves_of(annotation)):
                yield from paths_without_a_rule(rules, member, path)


def request_with(path, value):
    """Builds the smallest JSON that has `value` at a path of the table."""
    names, _, kind = path.partition("=")
    value = {"type": kind} if kind else value
    for name in reversed(names.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize(("route", "module", "name"), SDK_TYPES)
def test_every_field_of_the_sdks_is_in_the_table(route, module, name):
    request_type = getattr(importlib.import_module(module), name)
    assert sorted(set(paths_without_a_rule(TABLE[route], request_type))) == []


def test_a_field_that_the_table_lacks_is_noticed():
    request_type = importlib.import_module(SDK_TYPES[0][1]).CompletionCreateParamsStreaming
    removed = {"verbosity", "tools.function.strict", "messages.content=file"}
    rules = {path: rule for path, rule in TABLE["chat"].items() if path not in removed}
    assert set(paths_without_a_rule(rules, request_type)) == removed


@pytest.mark.parametrize("route", ROUTES)
def test_each_refused_field_gets_a_400_that_names_it(agent, route):
    url, body = ROUTES[route]
    for path, rule in TABLE[route].items():
        if rule.verdict == "refused":
            message = agent.post(url, 400, **body | request_with(path, "other"))["error"]["message"]
            assert message.startswith(path.partition("=")[0]) and message.endswith(rule.reason)


@pytest.mark.parametrize("route", ROUTES)
def test_a_refused_field_is_taken_with_a_value_that_changes_nothing(agent, route):
    url, body = ROUTES[route]
    neutral = {path: rule.neutral[0] for path, rule in TABLE[route].items() if rule.neutral and "." not in path}
    assert "error" not in {name for name, value in agent.post(url, **body, **neutral).items() if value}


def test_a_field_that_is_not_honoured_has_a_reason():
    assert all(rule.reason for rules in TABLE.values() for rule in rules.values() if rule.verdict != "honoured")


def test_unknown_fields_are_told_from_known_ones():
    assert unknown_fields("chat", ["temperature", "temprature", "mirostat"]) == ["temprature"]
