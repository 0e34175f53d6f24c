"""The `jqnn` command."""

import os
import sys
import warnings
from collections.abc import Sequence

from jqnn._text import printable
from jqnn._util import first_line
from jqnn.cli import commands, exchange, text  # noqa: F401 (each adds its commands to the app)
from jqnn.cli.options import app


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A failure is one line on standard error, unless JQNN_DEBUG is set."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        warnings.simplefilter("default", UserWarning)
        try:
            app(args, prog_name="jqnn")
        except Exception as error:
            if os.environ.get("JQNN_DEBUG"):
                raise
            is_explained = isinstance(error, ValueError | TypeError | OSError | ImportError)
            _say("error", error if is_explained else first_line(error))
            sys.exit(1)


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)
