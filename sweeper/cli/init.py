"""`sweeper init`."""

from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from sweeper.core.errors import InputError
from sweeper.core.files import Json, write_text
from sweeper.data.texts import check_first_rows
from sweeper.planning.importing import Imported, read_settings
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.words import command
from sweeper.spec.json_schema import schema_text
from sweeper.spec.load import spec_from_dict
from sweeper.workers.temporary import temporary_worker

Column = Annotated[str | None, typer.Option(metavar="COLUMN", help="If it is not recognised.")]


def init(
    model: Annotated[str | None, typer.Option(help="A hub id or a folder.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="The data to train on.")] = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Today's TRL, Axolotl or LLaMA-Factory file."),
    ] = None,
    prompt: Column = None,
    completion: Column = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("space.yaml"),
    setting: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any key under data, such as subset=main."),
    ] = None,
) -> None:
    """Write a commented space that suits this machine."""
    out = out.expanduser()
    if out.exists() or not out.parent.is_dir():
        fault = "exists already" if out.exists() else "is in a folder that does not exist"
        raise InputError(f"{out} {fault}. Choose another --out.")
    imported = read_settings(source) if source else Imported("")
    given: Json = {"train": data, "prompt": prompt, "completion": completion}
    given |= {
        key.removeprefix("data."): value
        for key, _, value in (pair.partition("=") for pair in setting or [])
    }
    given = {key: value for key, value in given.items() if value is not None}
    given, model = imported.data | given, model or imported.model
    if not model or "train" not in given:
        missing = "--data" if model else "--model"
        raise InputError(
            f"{missing} is missing" + (f", and {source} does not give it." if source else ".")
        )

    from sweeper.planning.starter import starter_space

    try:
        shapes = check_first_rows(spec_from_dict({"model": model, "data": given}).data)
        with Terminal() as terminal, temporary_worker("auto") as ask:
            terminal.status("Looking at the device, the model and the data")
            text = starter_space(model, given, out.parent, ask, imported)
    except InputError as error:
        if "et data." not in str(error):
            raise
        raise InputError(f"{error}\nHere, a key under data is given as --set KEY=VALUE.") from None
    write_text(out.with_name("space.schema.json"), schema_text())
    write_text(out, text)
    for setting_left in imported.left_out:
        Terminal().warn(f"Not carried over from {source}: {setting_left}")
    for shape in shapes[:1]:
        print(f"It trains on {shape}.")
        if shape.kind == "text" and shape.unused and "text" not in given:
            Terminal().warn(
                f'All of "{shape.trained}" is trained on, and no other column. To teach an answer '
                f"to it, delete {out} and add --prompt {quote(shape.trained)} --completion COLUMN."
            )
    print(f"Wrote {out}, and space.schema.json for editors.\nNext: {command('run', out)}")
