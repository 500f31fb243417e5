"""The `vlmc` command."""

import os
import signal
import sys
import warnings

import typer
from PIL import Image

from vlmc.cli import bench, chat, inspect, pack, run, serve, verify
from vlmc.cli.compile import compile_command
from vlmc.errors import VlmcError

app = typer.Typer(
    help="Compile vision-language models ahead of time and run them on a CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("compile")(compile_command)
app.command("run")(run.run_command)
app.command("chat")(chat.chat_command)
app.command("serve")(serve.serve_command)
app.command("verify")(verify.verify_command)
app.command("inspect")(inspect.inspect_command)
app.command("bench")(bench.bench_command)
app.command("pack")(pack.pack_command)


def main() -> None:
    # An exception, unlike the default action, lets a compile remove its unfinished files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have our own limit
    try:
        app(prog_name="vlmc")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (VlmcError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; try a smaller --context or --max-image-tokens")
