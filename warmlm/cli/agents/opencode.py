"""Sets up opencode, through the variable that holds a configuration that overrides the user's."""

import json

from warmlm.cli.agents.setup import Agent, Setup, Target

_KEY_VARIABLE = "WARMLM_CLIENT_KEY"


def _set_up(target: Target) -> Setup:
    model = {
        "name": target.model,
        "limit": {"context": target.context, "output": target.reply_tokens},  # Without these it never compacts.
        "modalities": {"input": target.modalities, "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "warmlm",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}"},
        "models": {target.model: model},
    }
    name = f"warmlm/{target.model}"
    config = {"provider": {"warmlm": provider}, "model": name, "small_model": name}
    return Setup([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, [_KEY_VARIABLE])


AGENT = Agent("opencode", "npm install -g opencode-ai", 8_000, 32_768, _set_up)
