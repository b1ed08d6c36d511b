"""Parses a Go template into nodes, and refuses what could not be run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import signature
from itertools import count
from typing import NoReturn

from warmlm.chat.templates.go import nodes
from warmlm.chat.templates.go.functions import FUNCTIONS
from warmlm.chat.templates.go.lexer import TemplateError, Token, tokenize, unquote
from warmlm.chat.templates.go.nodes import Body, Expression, Statement
from warmlm.chat.templates.go.printf import check_format

MAX_DEPTH = 64  # of blocks, parentheses and pipes together; real templates stay under 12

_CONSTANTS = {"true": True, "false": False, "nil": None}
_SHORT_CIRCUITS = {"and": False, "or": True}
_UNSUPPORTED = ("define", "template", "block", "call", "html", "js", "urlquery")


def parse(source: str) -> tuple[Body, frozenset[str]]:
    """Returns the template's body, and the names of the fields and variables that it reads, in lower case."""
    parser = _Parser(source)
    return parser.template(), frozenset(name.lower() for name in parser.names)


class _Parser:
    def __init__(self, source: str) -> None:
        self.names: set[str] = set()
        self._tokens = [token for token in tokenize(source) if token.text or token.kind == "eof"]
        self._position = 0
        self._scopes = [{"$": nodes.ROOT_SLOT}]
        self._new_slots = count(nodes.ROOT_SLOT + 1)
        self._depth = 0
        self._loops = 0

    def template(self) -> Body:
        body = self._body()
        if self._peek().kind != "eof":
            self._fail(f"{{{{ {self._peek().text} }}}} follows no if, with or range")
        return body

    def _body(self) -> Body:
        """Reads statements up to the end of the source, or up to the word `else` or `end`."""
        statements: list[Statement] = []
        self._deepen()
        with self._scope():
            while self._peek().kind != "eof":
                token = self._next()
                if token.kind == "text":
                    statements.append(token.text)
                elif self._peek().text in ("else", "end"):
                    break
                else:
                    statements.append(self._statement())
        self._depth -= 1
        return tuple(statements)

    def _statement(self) -> Statement:
        start = self._peek()
        if self._accept("if") or self._accept("with"):
            return self._branch(start)
        if self._accept("range"):
            return self._range(start)
        if self._accept("break") or self._accept("continue"):
            if not self._loops:
                self._fail(f"{start.text} is outside a range")
            self._expect("}}")
            return nodes.Jump("break" if start.text == "break" else "continue")
        action = self._action()
        return action if action.slots else nodes.Print(action.expression)

    def _branch(self, start: Token) -> nodes.Branch:
        with self._scope():
            arms = [self._arm()]
            otherwise: Body = ()
            while self._accept("else"):
                if not self._accept(start.text):
                    otherwise = self._else_body()
                    break
                arms.append(self._arm())
        self._end(start)
        return nodes.Branch(start.text == "with", tuple(arms), otherwise)

    def _arm(self) -> tuple[Expression, Body]:
        action = self._action()
        return action if action.slots else action.expression, self._body()

    def _range(self, start: Token) -> nodes.Range:
        with self._scope():
            source = self._action(takes_key=True)
            self._loops += 1
            body = self._body()
            self._loops -= 1
            otherwise = self._else_body() if self._accept("else") else ()
        self._end(start)
        return nodes.Range(source, body, otherwise, start.line)

    def _else_body(self) -> Body:
        self._expect("}}")
        return self._body()

    def _end(self, start: Token) -> None:
        if self._peek().kind == "eof":
            raise TemplateError(start.line, f"this {start.text} has no end")
        self._expect("end")
        self._expect("}}")

    def _action(self, *, takes_key: bool = False) -> nodes.Assignment:
        """Reads up to and including `}}`: a pipeline, and before it any variables that it is assigned to."""
        names = []
        if takes_key and self._peek().kind == "variable" and self._peek(1).text == ",":
            names.append(self._next().text)
            self._expect(",")
        declares = self._peek(1).text == ":="
        if self._peek().kind == "variable" and (declares or self._peek(1).text == "="):
            names.append(self._next().text)
            self._next()
        elif names:
            self._fail("a range's two variables must be followed by :=")
        depth = self._depth
        expression = self._pipeline()
        self._depth = depth  # Its pipes count until the action ends, since a later pipe wraps the earlier ones.
        if declares:
            self._scopes[-1].update(zip(names, self._new_slots, strict=False))
        slots = tuple(map(self._slot, names))
        self._expect("}}")
        return nodes.Assignment(slots, expression)

    def _pipeline(self) -> Expression:
        expression = self._command()
        while self._accept("|"):
            self._deepen()
            expression = self._command(expression)
        return expression

    def _command(self, *piped: Expression) -> Expression:
        start = self._peek()
        if start.kind != "word" or start.text in _CONSTANTS:
            operand = self._operand()
            if piped or self._at_operand():
                self._fail(f"{start.text[:40]} is not a function, so it takes no arguments")
            return operand
        self._next()
        arguments = []
        while self._at_operand():
            arguments.append(self._operand())
        return _call(start, (*arguments, *piped))

    def _at_operand(self) -> bool:
        token = self._peek()
        return token.text == "(" or token.kind not in ("symbol", "close", "right_parenthesis")

    def _operand(self) -> Expression:
        if not self._at_operand():
            self._unexpected("a value")
        token = self._next()
        if token.kind == "word":
            return nodes.Constant(_CONSTANTS[token.text]) if token.text in _CONSTANTS else _call(token, ())
        if token.kind in ("number", "string", "character"):
            return _literal(token)
        if token.text == "(":
            return self._parenthesised()
        variable, *fields = token.text.removesuffix(".").split(".")
        self.names.update(filter(None, (variable, *fields)))
        if not variable:
            return nodes.Fields(None, tuple(fields), token.line)
        return _with_fields(nodes.Variable(self._slot(variable)), token)

    def _parenthesised(self) -> Expression:
        self._deepen()
        expression = self._pipeline()
        self._depth -= 1
        if self._peek().kind != "right_parenthesis":
            self._unexpected(")")
        return _with_fields(expression, self._next())

    def _slot(self, name: str) -> int:
        for scope in reversed(self._scopes):
            if name in scope:
                return scope[name]
        raise TemplateError(self._peek().line, f"the variable {name[:40]} is not declared")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._scopes.append({})
        yield
        self._scopes.pop()

    def _deepen(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self._fail(f"it is nested more than {MAX_DEPTH} deep")

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _next(self) -> Token:
        self._position += 1
        return self._peek(-1)

    def _accept(self, text: str) -> bool:
        is_next = self._peek().text == text
        self._position += is_next
        return is_next

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._unexpected(text)

    def _unexpected(self, wanted: str) -> NoReturn:
        self._fail(f"expected {wanted}, got {self._peek().text[:40]}")

    def _fail(self, cause: str) -> NoReturn:
        raise TemplateError(self._peek().line, cause)


def _with_fields(receiver: Expression, token: Token) -> Expression:
    """Applies the fields with which a token such as `$call.Function` or `).Role` ends."""
    names = token.text.split(".")[1:]
    return nodes.Fields(receiver, tuple(names), token.line) if names else receiver


def _literal(token: Token) -> nodes.Constant:
    if token.kind == "number":
        return nodes.Constant(float(token.text) if "." in token.text else int(token.text))
    try:
        text = unquote(token.text)
        return nodes.Constant(text if token.kind == "string" else ord(text))
    except (ValueError, TypeError):
        raise TemplateError(token.line, f"{token.text[:40]} is not a valid {token.kind}") from None


def _call(start: Token, arguments: tuple[Expression, ...]) -> Expression:
    name = start.text
    if name in _UNSUPPORTED:
        raise TemplateError(start.line, f"{name} is not supported")
    if name not in FUNCTIONS and name not in _SHORT_CIRCUITS:
        raise TemplateError(start.line, f"there is no function named {name[:40]}")
    if not _takes(name, len(arguments)):
        raise TemplateError(start.line, f"{name} can't take {len(arguments)} argument(s)")
    if name in _SHORT_CIRCUITS:
        return nodes.ShortCircuit(_SHORT_CIRCUITS[name], arguments)
    if name == "printf" and isinstance(arguments[0], nodes.Constant):
        try:
            check_format(str(arguments[0].value))
        except ValueError as error:
            raise TemplateError(start.line, f"printf: {error}") from None
    return nodes.Call(name, FUNCTIONS[name], arguments, start.line)


@cache
def _takes(name: str, arguments: int) -> bool:
    if name in _SHORT_CIRCUITS:
        return arguments > 0
    try:
        signature(FUNCTIONS[name]).bind(*range(arguments))
    except TypeError:
        return False
    return True
