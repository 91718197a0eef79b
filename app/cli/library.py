"""`pull`, `import` and `models`."""

from typing import TYPE_CHECKING

import click

from redkiln.app.cli.options import json_option
from redkiln.engine.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.library.store import LocalModel


@click.command()
@click.argument("repo", metavar="REPO[:QUANT]")
@json_option
def pull(repo: str, as_json: bool) -> None:
    """Add a Hub repo to the library.

    Takes its GGUF, or converts its checkpoint as `import` does. synthetic:SHAPE writes a model instead.
    """
    from redkiln.app.cli.output import obtained
    from redkiln.app.library.store import list_models

    model = obtained(repo)
    if model not in list_models()[0]:
        fix = "Give its path as MODEL, or copy it into the library with `redkiln import`."
        raise RedkilnError(f"{repo} is a file, not a Hub repo.", fix)
    _print_model(model, as_json)


@click.command("import")
@click.argument("path")
@click.option("--quant", default="", metavar="Q", help="What to convert an unquantised checkpoint to. Default: Q8_0.")
@click.option("--name", default="", metavar="N", help="Its name in the library. Default: the folder's or the file's.")
@json_option
def import_(path: str, quant: str, name: str, as_json: bool) -> None:
    """Add a checkpoint folder or a GGUF file to the library.

    Converts Llama, Mistral, Qwen2 and Qwen3 safetensors, unquantised or 4-bit AWQ. PATH is left as it is.
    """
    from redkiln.app.cli.output import showing_progress
    from redkiln.app.library.importing import import_model
    from redkiln.app.library.store import LocalModel

    *_, model = showing_progress(import_model(path, quant, name))
    assert isinstance(model, LocalModel)
    _print_model(model, as_json)


def _print_model(model: "LocalModel", as_json: bool) -> None:
    import msgspec

    from redkiln.app.cli.output import print_json, print_table
    from redkiln.engine.units import size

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
