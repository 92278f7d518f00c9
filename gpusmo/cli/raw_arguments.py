"""Commands whose arguments follow the syntax of another program."""

from typing import Any

from typer.core import TyperCommand


class RawArgumentsCommand(TyperCommand):
    """Passes its arguments unparsed in `Context.args`, unless the only one requests the help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if len(args) == 1 and args[0] in ctx.help_option_names:
            return super().parse_args(ctx, args)
        ctx.args = args
        return args

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write nothing, since the command's docstring lists its options."""
