"""`warmlm launch` starts a coding agent that is set up for the server, and changes none of the user's files."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys

from warmlm.cli.agents import aider, claude, codex, opencode
from warmlm.cli.agents.setup import Agent, Setup, Target
from warmlm.cli.connection import Connection, add_server_flags, running_server, server_for
from warmlm.cli.flags import read_settings
from warmlm.errors import StartupError
from warmlm.settings import Settings

AGENTS = {agent.program: agent for agent in (codex.AGENT, claude.AGENT, opencode.AGENT, aider.AGENT)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "warmlm launch CLIENT [MODEL] [flags] [-- the client's own arguments]"
    parser.add_argument("client", choices=AGENTS, metavar="CLIENT", help=", ".join(AGENTS))
    parser.add_argument("name", nargs="?", metavar="MODEL", help="a Hub id or a folder (the running server's model)")
    parser.add_argument("--print", action="store_true", help="print the settings as a shell command, and start nothing")
    add_server_flags(parser, unix_socket=False)


def run(arguments: argparse.Namespace) -> int:
    agent = AGENTS[arguments.client]
    settings = read_settings(arguments)
    if arguments.print:
        running = running_server(arguments, settings)
        if running is None:
            address = Connection.to(settings).address
            raise StartupError(f"--print needs a server with that model at {address}; start one with warmlm serve.")
        print(_shell_command(agent, _set_up(agent, *running, settings), arguments.passed_on))
        return 0
    if shutil.which(agent.program) is None:
        raise StartupError(f"{agent.program} is not on the PATH; install it with: {agent.install}")
    with server_for(arguments, settings) as (connection, model):
        setup = _set_up(agent, connection, model, settings)
        key = dict.fromkeys(setup.key_variables, connection.api_key or "none")
        command = [agent.program, *setup.arguments, *arguments.passed_on]
        return _run_client(command, {**os.environ, **setup.environment, **key})


def _set_up(agent: Agent, connection: Connection, model: str, settings: Settings) -> Setup:
    connection.load(model)  # Loading settles the context.
    description = connection.describe(model)
    context = description["details"]["context_length"]
    target = Target(connection.url, model, context, description["capabilities"], settings.cache_root)
    warning = agent.context_warning(target)
    if warning:
        print(f"warmlm: warning: {warning}", file=sys.stderr)
    return agent.set_up(target)


def _shell_command(agent: Agent, setup: Setup, passed_on: list[str]) -> str:
    """Write the command for a POSIX shell. The key stays in its variable, and off the screen."""
    lines = [f"{name}={shlex.quote(value)}" for name, value in setup.environment.items()]
    lines += [f'{name}="${{WARMLM_API_KEY:-none}}"' for name in setup.key_variables]
    return " \\\n".join([*lines, shlex.join([agent.program, *setup.arguments, *passed_on])])


def _run_client(command: list[str], environment: dict[str, str]) -> int:
    """Run the client on this terminal, and return its exit status as a shell would."""
    try:
        client = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise StartupError(f"can't run {command[0]}: {error.strerror}.") from None
    # The terminal sends Ctrl-C to the client too, where it ends a reply and not the session.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: client.send_signal(received))
    status = client.wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return 128 - status if status < 0 else status
