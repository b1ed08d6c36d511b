"""Defines the nodes of a parsed template, each of which can run itself."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from warmlm.chat.templates.go.lexer import TemplateError
from warmlm.chat.templates.go.values import Slice, Value, field_of, to_text, type_name
from warmlm.chat.templates.limits import Meter, check_length

ROOT_SLOT = 0  # of the variable `$`

Signal = Literal["break", "continue"] | None  # what a statement tells the loop around it


class Run:
    """Holds the state of one rendering."""

    def __init__(self, meter: Meter, before_item: Callable[[Value], str] | None = None) -> None:
        """`before_item` gives text to write before each turn of a loop."""
        self.meter = meter
        self.before_item = before_item
        self.variables: dict[int, Value] = {}  # by slot; the parser gives each declaration its own
        self.pieces: list[str] = []
        self._length = 0

    def write(self, text: str) -> None:
        self._length += len(text)
        check_length(self._length)
        self.pieces.append(text)

    def template(self, body: "Body", data: Value) -> None:
        self.meter.step()
        self.variables[ROOT_SLOT] = data
        self.body(body, data)

    def body(self, body: "Body", dot: Value) -> Signal:
        for statement in body:
            if isinstance(statement, str):
                self.write(statement)
            elif signal := statement.execute(self, dot):
                return signal
        return None


@dataclass(frozen=True)
class Constant:
    value: Value

    def evaluate(self, run: Run, dot: Value) -> Value:
        return self.value


@dataclass(frozen=True)
class Variable:
    slot: int

    def evaluate(self, run: Run, dot: Value) -> Value:
        return run.variables.get(self.slot)


@dataclass(frozen=True)
class Fields:
    """A chain such as `.Function.Name`."""

    receiver: "Expression | None"  # None for the dot
    names: tuple[str, ...]
    line: int

    def evaluate(self, run: Run, dot: Value) -> Value:
        value = self.receiver.evaluate(run, dot) if self.receiver else dot
        try:
            for name in self.names:
                value = field_of(value, name)
        except ValueError as error:
            raise TemplateError(self.line, str(error)) from None
        return value


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Value]
    arguments: tuple["Expression", ...]
    line: int

    def evaluate(self, run: Run, dot: Value) -> Value:
        run.meter.step()
        arguments = [argument.evaluate(run, dot) for argument in self.arguments]
        try:
            result = self.function(*arguments)
        except ValueError as error:
            raise TemplateError(self.line, f"{self.name}: {error}") from None
        if isinstance(result, str):
            check_length(len(result))
            run.meter.write(len(result))
        return result


@dataclass(frozen=True)
class ShortCircuit:
    """`and` or `or`, which gives the first argument that decides it, or else the last."""

    stops_at: bool
    arguments: tuple["Expression", ...]

    def evaluate(self, run: Run, dot: Value) -> Value:
        for argument in self.arguments:
            value = argument.evaluate(run, dot)
            if bool(value) is self.stops_at:
                break
        return value


@dataclass(frozen=True)
class Assignment:
    slots: tuple[int, ...]  # Only a `range` has two.
    expression: "Expression"

    def evaluate(self, run: Run, dot: Value) -> Value:
        value = self.expression.evaluate(run, dot)
        for slot in self.slots:
            run.variables[slot] = value
        return value

    def execute(self, run: Run, dot: Value) -> Signal:
        self.evaluate(run, dot)
        return None


@dataclass(frozen=True)
class Print:
    expression: "Expression"

    def execute(self, run: Run, dot: Value) -> Signal:
        run.meter.step()
        value = self.expression.evaluate(run, dot)
        run.write("<no value>" if value is None else to_text(value))
        return None


@dataclass(frozen=True)
class Jump:
    signal: Signal

    def execute(self, run: Run, dot: Value) -> Signal:
        return self.signal


@dataclass(frozen=True)
class Branch:
    """An `if` or a `with`, and each `else if` or `else with` that follows it."""

    sets_dot: bool
    arms: tuple[tuple["Expression", "Body"], ...]
    otherwise: "Body"

    def execute(self, run: Run, dot: Value) -> Signal:
        for condition, body in self.arms:
            if value := condition.evaluate(run, dot):
                return run.body(body, value if self.sets_dot else dot)
        return run.body(self.otherwise, dot)


@dataclass(frozen=True)
class Range:
    source: Assignment  # Its slots take the item, or the key and the item.
    body: "Body"
    otherwise: "Body"
    line: int

    def execute(self, run: Run, dot: Value) -> Signal:
        is_empty = True
        for key, item in self._pairs(self.source.evaluate(run, dot)):
            is_empty = False
            run.meter.step()
            run.variables.update(zip(reversed(self.source.slots), (item, key), strict=False))
            if run.before_item:
                run.write(run.before_item(item))
            if run.body(self.body, item) == "break":
                break
        # In the `else`, Go lets a `continue` reach the outer loop, but not a `break`.
        return "continue" if is_empty and run.body(self.otherwise, dot) == "continue" else None

    def _pairs(self, value: Value) -> Iterable[tuple[Value, Value]]:
        if isinstance(value, Slice | list):
            return enumerate(value)
        if isinstance(value, dict):
            return sorted(value.items())
        if type(value) is int:
            return enumerate(range(value))
        if value is None:
            return ()
        raise TemplateError(self.line, f"can't range over {type_name(value)}")


Expression = Constant | Variable | Fields | Call | ShortCircuit | Assignment
Statement = str | Print | Assignment | Jump | Branch | Range
Body = tuple[Statement, ...]
