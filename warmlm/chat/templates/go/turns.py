"""Serves Ollama's older templates, which have no .Messages and are run once for each .Prompt and .Response."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from warmlm.chat.templates.go import nodes
from warmlm.chat.templates.go.lexer import TemplateError
from warmlm.chat.templates.go.nodes import Body, Expression, Statement
from warmlm.chat.templates.go.values import Struct

PRINT_RESPONSE = nodes.Print(nodes.Fields(None, ("Response",), line=0))

_FIELD_BY_ROLE = {"system": "System", "user": "Prompt", "assistant": "Response"}
_EMPTY_TURN = dict.fromkeys(_FIELD_BY_ROLE.values(), "")


def turns(messages: Iterable[Struct]) -> Iterator[dict[str, str]]:
    """Groups messages into turns of a system prompt, a question and a reply. Ollama drops the other roles."""
    turn = dict(_EMPTY_TURN)
    for message in messages:
        name = _FIELD_BY_ROLE.get(message.fields["Role"])
        if name is None:
            continue
        # After an empty reply, Ollama would write the next question over the one before.
        if name != "Response" and (turn["Prompt"] or turn["Response"]):
            yield turn
            turn = dict(_EMPTY_TURN)
        turn[name] = message.fields["Content"]
    yield turn


def up_to_response(body: Body) -> Body:
    """Returns the template for the last turn, which leaves the reply open: all after {{ .Response }} is cut."""
    return _Cutter().body(body)


class _Cutter:
    def __init__(self) -> None:
        self._has_cut = False

    def body(self, body: Body) -> Body:
        return tuple(self._statement(statement) for statement in body if not self._has_cut)

    def _statement(self, statement: Statement) -> Statement:
        if isinstance(statement, nodes.Branch):
            arms = tuple((condition, self.body(body)) for condition, body in statement.arms)
            return replace(statement, arms=arms, otherwise=self.body(statement.otherwise))
        if isinstance(statement, nodes.Range):
            return replace(statement, body=self.body(statement.body), otherwise=self.body(statement.otherwise))
        if isinstance(statement, nodes.Print | nodes.Assignment) and (found := _response_in(statement.expression)):
            if found is not statement.expression:
                raise TemplateError(found.line, ".Response is supported only on its own, as {{ .Response }}")
            self._has_cut = True
        return statement


def _response_in(expression: Expression) -> nodes.Fields | None:
    if isinstance(expression, nodes.Call | nodes.ShortCircuit):
        return next(filter(None, map(_response_in, expression.arguments)), None)
    if isinstance(expression, nodes.Fields) and expression.receiver is None and "Response" in expression.names:
        return expression
    return None
