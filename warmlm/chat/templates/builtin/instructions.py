"""Tells a model its tools, for the families whose prompts do that in prose.

The markup is the family's. The sentences are ours, so they are not word for word those that it was trained on.
"""

from collections.abc import Iterable

from warmlm.chat.messages import ToolCall
from warmlm.chat.templates.builtin.chat import calls_in

_EXAMPLE = ToolCall("", "function_name", {"first_parameter": "its value", "second_parameter": "its value"})


def for_tools(definitions: Iterable[str], call_format: str) -> str:
    listed = "\n".join(["<tools>", *definitions, "</tools>"])
    return (
        f"# Tools\n\nThese functions are available to you:\n\n{listed}\n\n"
        "Answer directly when none of them helps. To call one, give all its required parameters, "
        f"and end your reply with this markup:\n\n{calls_in(call_format, [_EXAMPLE])}"
    )
