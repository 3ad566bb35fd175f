"""The `counterfoil` command.

LangGraph, SQLAlchemy, Pydantic and Rich together take longer to import than `--help` may. So the modules that
declare commands import only Typer at the top, and each command imports what it needs.
"""


def main() -> None:
    from counterfoil.cli.program import program

    program(prog_name="counterfoil")
