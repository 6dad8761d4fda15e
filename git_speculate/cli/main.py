"""The entry point, which runs a command and converts its exception to an exit status."""

import gc
import sys
from typing import NoReturn

import click

from git_speculate.cli.commands import inspect, maintenance, merge, project, race
from git_speculate.cli.options import verbose_option
from git_speculate.util.cancellation import install_interrupt_handler
lazy from git_speculate.cli.diagnostics import convert_exception, print_error


class _OrderedGroup(click.Group):
    """A group whose help lists the commands in the order of registration."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    commands=[*module.COMMANDS for module in (race, inspect, merge, maintenance, project)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="git-speculate", prog_name="git-speculate")
def cli() -> None:
    """Race coding agents on one task; your tests pick the winner.

    Each candidate works on its own branch, in its own sandbox. Nothing is merged for you.

    \b
    git speculate start "Fix the parser" -a claude -a codex --validate pytest
    """


for _command in (cli, *cli.commands.values(), *merge.manage_hook.commands.values()):
    verbose_option(_command)


def main() -> NoReturn:
    gc.set_threshold(50_000)  # imports create many objects and no garbage
    install_interrupt_handler()
    try:
        status = cli.main(
            prog_name="git speculate", complete_var="_GIT_SPECULATE_COMPLETE", standalone_mode=False
        )
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.Abort as error:
        # click also converts an EOFError to Abort, but one that escapes a command is a bug.
        cause = error.__cause__
        status = print_error(convert_exception(cause)) if isinstance(cause, EOFError) else 130
    except Exception as error:
        status = print_error(convert_exception(error))
    gc.freeze()  # skips the collection at interpreter exit
    sys.exit(status or 0)
