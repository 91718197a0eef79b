"""`desktop` and `completion`: redkiln in the application menu and in the shell."""

import click

from redkiln.app.cli.options import json_option


@click.command()
@click.option("--remove", is_flag=True, help="Take it out again.")
@json_option
def desktop(remove: bool, as_json: bool) -> None:
    """Put redkiln in the application menu (Linux)."""
    from redkiln.app.cli.output import print_json
    from redkiln.app.common.display import printable
    from redkiln.app.setup.desktop import install_entry, remove_entry

    entry = remove_entry() if remove else install_entry()
    if as_json:
        print_json({"path": str(entry) if entry else None, "installed": not remove})
    else:
        click.echo(printable(f"{'Removed' if remove else 'Wrote'} {entry}." if entry else "There was no entry."))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.option("--line", hidden=True, help="For the script: the command up to the cursor.")
@click.option("--replacing", hidden=True, help="For the script: the part of the last word that bash will replace.")
@click.pass_context
def completion(context: click.Context, shell: str, line: str | None, replacing: str | None) -> None:
    """Print the script for a shell's Tab key.

    \b
    In ~/.bashrc:   source <(redkiln completion bash)
    In ~/.zshrc:    source <(redkiln completion zsh)
    For fish, once: redkiln completion fish > ~/.config/fish/completions/redkiln.fish
    """
    if line is None:
        from importlib.resources import files

        click.echo(files("redkiln.app.cli").joinpath(f"shells/redkiln.{shell}").read_text("utf-8"), nl=False)
    else:
        from redkiln.app.cli.completing import answer

        click.echo(answer(context.find_root().command, line, replacing))
