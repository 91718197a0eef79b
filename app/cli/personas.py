"""`personas`: saved system prompts with their sampling."""

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.common.errors import RedkilnError


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def personas(context: click.Context, as_json: bool) -> None:
    """List, save or delete system prompts with their sampling."""
    if context.invoked_subcommand:
        if as_json:
            raise click.UsageError(f"`{context.invoked_subcommand}` takes no --json.")
        return
    from msgspec.structs import asdict

    from redkiln.app.chat.personas import Personas, describe_settings
    from redkiln.app.chat.records import one_line
    from redkiln.app.chat.store import ChatStore
    from redkiln.app.cli.output import print_aside, print_json, print_table

    saved = Personas(ChatStore().database).all()
    if as_json:
        print_json([{"name": name, **asdict(options)} for name, options in saved.items()])
    elif saved:
        rows = [(name, describe_settings(options), one_line(options.system, 60)) for name, options in saved.items()]
        print_table([("Name", "Settings", "System prompt"), *rows])
    else:
        print_aside("No persona is saved yet. `redkiln personas save NAME --system TEXT` saves one.")


@personas.command()
@click.argument("name")
@click.option("--system", default="", help="The system prompt.")
@click.option("--reasoning/--no-reasoning", default=None, help="Turn reasoning on or off, where the model allows it.")
@click.option("--force", is_flag=True, help="Replace a persona of that name.")
@settings_option
def save(name: str, system: str, reasoning: bool | None, force: bool, assignments: tuple[str, ...]) -> None:
    """Save one. --set gives its sampling."""
    from redkiln.app.chat.personas import Personas
    from redkiln.app.chat.records import ChatOptions
    from redkiln.app.chat.store import ChatStore
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.session.sampling import SAMPLING_KEYS, checked_sampling

    given = parse_assignments(assignments)
    if others := [key for key in given if key not in SAMPLING_KEYS]:
        raise RedkilnError(f"A persona cannot hold {others[0]!r}.", f"It holds: {', '.join(SAMPLING_KEYS)}.")
    with ChatStore() as store:
        Personas(store.database).save(name, ChatOptions(system.strip(), checked_sampling(given), reasoning), force)


@personas.command()
@click.argument("persona", metavar="NAME")
def delete(persona: str) -> None:
    """Delete one. The chats that used it keep their copies."""
    from redkiln.app.chat.personas import Personas
    from redkiln.app.chat.store import ChatStore

    with ChatStore() as store:
        Personas(store.database).delete(persona)
