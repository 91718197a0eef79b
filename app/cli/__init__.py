"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import click

from redkiln.app.cli import (
    chat,
    chats,
    checkup,
    integration,
    kernels,
    library,
    machine,
    personas,
    rates,
    serve,
    share,
    tuning,
    versus,
)
from redkiln.app.cli.options import CommandGroup, settings_option


@click.group(cls=CommandGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="redkiln")
@settings_option
@click.pass_context
def main(context: click.Context, assignments: tuple[str, ...]) -> None:
    """Chat with language models on your own GPU. With no command, opens the chat.

    MODEL is a library name, a GGUF path, a Hub repo (OWNER/NAME[:QUANT]) or synthetic:SHAPE.
    """
    if context.invoked_subcommand is None:
        context.invoke(chat.chat, assignments=assignments)
    elif assignments:
        raise click.UsageError(f"Put --set after `{context.invoked_subcommand}`.")


for command in (
    chat.chat,
    chat.ask,
    serve.serve,
    share.share,
    chats.chats,
    personas.personas,
    library.pull,
    library.import_,
    library.models,
    library.remove,
    library.search,
    library.fit,
    machine.doctor,
    machine.setup,
    checkup.checkup,
    integration.desktop,
    integration.completion,
    kernels.kernels,
    tuning.grade,
    tuning.tune,
    rates.bench,
    rates.rates,
    rates.profile,
    versus.versus,
):
    main.add_command(command)
