"""The `counterfoil` command.

LangGraph, SQLAlchemy, Pydantic and Rich together take longer to import than `--help` may. So the modules that
declare commands, and those in `output`, import them only inside the functions that need them.
"""


def main() -> None:
    from counterfoil.cli.program import program

    program(prog_name="counterfoil")
