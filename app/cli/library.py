"""`pull` and `models`."""

import click

from redkiln.app.cli.options import json_option
from redkiln.engine.errors import RedkilnError


@click.command()
@click.argument("repo", metavar="REPO[:QUANT]")
@json_option
def pull(repo: str, as_json: bool) -> None:
    """Add a Hub repo to the library.

    Takes its GGUF, or converts a Llama-family safetensors checkpoint. synthetic:SHAPE writes a model instead.
    """
    import msgspec

    from redkiln.app.cli.output import obtained, print_json, print_table
    from redkiln.app.library.store import list_models
    from redkiln.engine.units import size

    model = obtained(repo)
    if model not in list_models()[0]:
        raise RedkilnError(f"{repo} is a file, not a Hub repo.", "Use it where it is: give its path as MODEL.")
    if as_json:
        print_json(msgspec.structs.asdict(model))
    else:
        print_table([(model.name, size(model.bytes), model.path)])


@click.command()
@json_option
def models(as_json: bool) -> None:
    """List the library."""
    import msgspec

    from redkiln.app.cli.output import print_aside, print_json, print_table
    from redkiln.app.library.obtain import STARTER
    from redkiln.app.library.store import list_models
    from redkiln.engine.units import size

    found, problems = list_models()
    for problem in problems:
        print_aside(str(problem))
    if as_json:
        print_json([msgspec.structs.asdict(model) for model in found])
    elif found:
        print_table([("NAME", "SIZE", "PATH"), *((model.name, size(model.bytes), model.path) for model in found)])
    else:
        print_aside(f"The library is empty. Try: redkiln pull {STARTER}")
