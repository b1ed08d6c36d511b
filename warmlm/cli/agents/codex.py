"""Sets up Codex, through overrides on its command line."""

import json

from warmlm.cli.agents.setup import Agent, Setup, Target

_KEY_VARIABLE = "WARMLM_CLIENT_KEY"
_PREFILL_MILLISECONDS = 3_600_000

# A catalog's entry replaces Codex's own instructions, which are written for OpenAI's models.
_INSTRUCTIONS = """\
You are a coding agent, working with the user in their terminal and their project.

Carry a task through to its end: read the code that matters, make the change, and check it with the project's own \
tests or build. Follow the project's conventions and any AGENTS.md. Change only what the task needs. Never undo \
changes that you did not make, and run a destructive command only if the user asks for it.

Read and search files with shell commands. Edit them with the apply_patch tool, whose input looks like this:

*** Begin Patch
*** Update File: src/app.py
@@
 a line that stays
-a line to remove
+a line to add
*** Add File: notes.txt
+every line of a new file starts with a plus
*** Delete File: old.txt
*** End Patch

When you have finished, say briefly what you changed and how you checked it.
"""


def _set_up(target: Target) -> Setup:
    overrides = {
        "model": target.model,
        "model_provider": "warmlm",
        "model_providers.warmlm.name": "warmlm",
        "model_providers.warmlm.base_url": f"{target.url}/v1",
        "model_providers.warmlm.wire_api": "responses",
        "model_providers.warmlm.env_key": _KEY_VARIABLE,
        "model_providers.warmlm.stream_idle_timeout_ms": _PREFILL_MILLISECONDS,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.reply_tokens,
        "model_catalog_json": target.file_with({"models": [_catalog_entry(target)]}),
        "web_search": "disabled",  # Only OpenAI's servers can run it.
    }
    arguments = []
    for name, value in overrides.items():
        arguments += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # these values are TOML too
    return Setup(arguments, {}, [_KEY_VARIABLE])


def _catalog_entry(target: Target) -> dict[str, object]:
    """Without an entry, Codex tells the model to use apply_patch and does not offer that tool."""
    efforts = ("low", "medium", "high") if "thinking" in target.capabilities else ()
    return {
        "slug": target.model,
        "display_name": target.model,
        "base_instructions": _INSTRUCTIONS,
        "context_window": target.context,
        "input_modalities": target.modalities,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, target.context // 8)},
        "supported_reasoning_levels": [{"effort": effort, "description": f"{effort} effort"} for effort in efforts],
        "supports_parallel_tool_calls": True,
        "supports_reasoning_summaries": False,
        "support_verbosity": False,
        "experimental_supported_tools": [],
        "supported_in_api": True,
        "visibility": "list",
        "priority": 0,
    }


AGENT = Agent("codex", "npm install -g @openai/codex", 6_500, 32_768, _set_up)
