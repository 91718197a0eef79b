"""`chats`: the saved conversations."""

from pathlib import Path

import click

from redkiln.app.cli.options import force_option, json_option


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def chats(context: click.Context, as_json: bool) -> None:
    """List, search, export, rename or delete saved chats."""
    if context.invoked_subcommand is None:
        _print_chats("", as_json)
    elif as_json:
        raise click.UsageError(f"Put --json after `{context.invoked_subcommand}`.")


@chats.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List them, the latest first."""
    _print_chats("", as_json)


@chats.command()
@click.argument("words", nargs=-1, required=True)
@json_option
def search(words: tuple[str, ...], as_json: bool) -> None:
    """List those that hold all the WORDS."""
    _print_chats(" ".join(words), as_json)


@chats.command()
@click.argument("chat_id", metavar="ID", type=int)
@click.option("--out", type=click.Path(path_type=Path), help="Save as this .md or .json file.")
@force_option
@json_option
def export(chat_id: int, out: Path | None, force: bool, as_json: bool) -> None:
    """Print one as Markdown."""
    from redkiln.app.chat import export as exports
    from redkiln.app.chat.store import ChatStore

    chat = ChatStore().load(chat_id)
    if out:
        exports.export(chat, out, force)
    if as_json or not out:
        click.echo(exports.as_json(chat) if as_json else exports.as_markdown(chat), nl=False)


@chats.command()
@click.argument("chat_id", metavar="ID", type=int)
@click.argument("title")
def rename(chat_id: int, title: str) -> None:
    """Give one a title."""
    from redkiln.app.chat.store import ChatStore

    with ChatStore() as store:
        store.rename(chat_id, title)


@chats.command()
@click.argument("chat_id", metavar="ID", type=int)
def delete(chat_id: int) -> None:
    """Delete one for good."""
    from redkiln.app.chat.store import ChatStore

    with ChatStore() as store:
        store.delete(chat_id)


def _print_chats(words: str, as_json: bool) -> None:
    from redkiln.app.chat.records import timestamp
    from redkiln.app.chat.store import ChatStore
    from redkiln.app.cli.output import print_aside, print_json, print_table

    found = ChatStore().search(words)
    if as_json:
        keys = ("id", "title", "model", "messages", "excerpt")
        print_json([{key: getattr(chat, key) for key in keys} | {"updated": timestamp(chat.updated)} for chat in found])
    elif found:
        rows = [
            (str(chat.id), timestamp(chat.updated)[:10], str(chat.messages), chat.title, chat.excerpt or chat.model)
            for chat in found
        ]
        print_table([("ID", "Date", "Messages", "Title", "Found" if words else "Model"), *rows])
    else:
        print_aside("No chat holds those words." if words else "No chat is saved yet.")
