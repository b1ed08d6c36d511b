"""Sets up aider, through its flags."""

from warmlm.cli.agents.setup import Agent, Setup, Target


def _set_up(target: Target) -> Setup:
    name = f"openai/{target.model}"
    metadata = {
        "max_input_tokens": target.context - target.reply_tokens,
        "max_output_tokens": target.reply_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
        "supports_vision": "image" in target.modalities,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    arguments = [
        f"--model={name}",
        f"--weak-model={name}",
        f"--editor-model={name}",
        f"--openai-api-base={target.url}/v1",
        f"--model-metadata-file={target.file_with({name: metadata})}",
        "--map-refresh=files",  # Otherwise the repository map changes with each message, and misses the cache.
    ]
    return Setup(arguments, {"OPENAI_API_BASE": f"{target.url}/v1"}, ["OPENAI_API_KEY", "AIDER_OPENAI_API_KEY"])


AGENT = Agent("aider", "python -m pip install aider-install && aider-install", 2_000, 8_192, _set_up)
