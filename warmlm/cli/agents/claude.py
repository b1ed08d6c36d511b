"""Sets up Claude Code, through its variables."""

from warmlm.cli.agents.setup import Agent, Setup, Target

_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
_CLOUD_SWITCHES = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


def _set_up(target: Target) -> Setup:
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_API_KEY": "",  # the user's real key is not for this server
        **dict.fromkeys(_MODEL_VARIABLES, target.model),
        **dict.fromkeys(_CLOUD_SWITCHES, "0"),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),  # Its default is a million.
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # The `env` in the user's settings overrides the environment, and --settings overrides both.
    settings = target.file_with({"env": environment})
    # Its auto mode has the model review each command, in a prompt of its own of about 31,000 tokens.
    return Setup(["--settings", settings, "--permission-mode", "default"], environment, ["ANTHROPIC_AUTH_TOKEN"])


AGENT = Agent("claude", "npm install -g @anthropic-ai/claude-code", 13_000, 65_536, _set_up)
