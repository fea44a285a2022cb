"""The root command group, which converts the library's errors and warnings to command-line messages."""

import gc
import re
import warnings
from typing import Any

import click

import sepset as ss
from sepset_kernels import JitDisabledError

_KEYWORD_ARGUMENT = re.compile(r'(?<= )(\w+)=(?:True\b|("[^"]*")|(?=[ .,;]))')
"""A keyword argument in a message. Group 1 is its name, and group 2 is any quoted value."""
_UNKNOWN_LABEL = re.compile(r"'([^']*)' is not a (?:state|number)")


class CommandGroup(click.Group):
    """A command group that shows Sepset's errors and warnings as messages, without tracebacks."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run the group as the main program of the process."""
        try:
            return super().__call__(*args, **options)
        finally:
            # Otherwise, the exit waits for a garbage collection over all the objects of numba and pandas.
            gc.freeze()

    def invoke(self, context: click.Context) -> Any:
        """Invoke the subcommand, and convert expected exceptions to `ClickException`."""
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            try:
                return super().invoke(context)
            except BrokenPipeError:
                raise  # click then exits without a message.
            except (ss.SepsetError, OSError, JitDisabledError) as error:
                raise click.ClickException(self._translate_message(context, str(error))) from None

    def _translate_message(self, context: click.Context, message: str) -> str:
        """Replace keyword arguments in `message`, such as `skip_lines=`, with the subcommand's matching flags."""
        command = self.commands.get(context.invoked_subcommand or "", self)
        flags = [option.opts[0] for option in command.params if isinstance(option, click.Option)]
        flag_by_keyword = {flag.removeprefix("--").replace("-", "_"): flag for flag in flags}

        def replace_keyword(match: re.Match[str]) -> str:
            keyword, value = match.groups()
            if keyword not in flag_by_keyword:
                return match[0]
            flag = flag_by_keyword[keyword]
            return f"{flag} {value}" if value else flag

        message = _KEYWORD_ARGUMENT.sub(replace_keyword, message)
        if "--missing" in flags:
            from sepset.io.csv import MISSING_VALUE_MARKERS

            message = re.sub(r" (?:to|in) ss\.read_cases", "", message)
            label_match = _UNKNOWN_LABEL.search(message)
            if label_match and label_match[1].lower() in MISSING_VALUE_MARKERS:
                message += f" If it is a missing value, pass --missing {label_match[1]!r}."
        if "--ignore" in flags:
            message = message.replace("drop it", "pass --ignore")
        return message


def _print_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sepset")
def main() -> None:
    """Run inference and learning in probabilistic graphical models."""
