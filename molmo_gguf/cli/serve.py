"""`molmo-gguf serve`: llama-server, set up for the model."""

from contextlib import suppress

import click

from molmo_gguf.cli import console
from molmo_gguf.cli.running import ModelCommand, Setup, model_options


@click.command("serve", cls=ModelCommand)
@model_options
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    metavar="N",
    help="0 picks a free one.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def command(setup: Setup, port: int, host: str) -> None:
    """Serve the model over the OpenAI API, with llama-server.

    Finds the mmproj and sets the flags that the model needs. Flags after -- go to llama-server.
    """
    from molmo_gguf.inference.serving import serve

    files, executable = setup.files(), setup.server_program()
    with suppress(KeyboardInterrupt):  # the way to stop a server, so not a failure
        serve(files, executable, host, port, setup.llama_args, console.say)
