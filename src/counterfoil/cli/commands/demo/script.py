"""The demo's narration. Every figure in it is read from the shop."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from counterfoil.cli.commands.demo.processes import REQUEST, play, staged
from counterfoil.cli.exits import Code
from counterfoil.cli.output import documents, terminal

_SIDES = {
    "langgraph": ("Plain LangGraph", 'SqliteSaver, durability="sync", the stock approval middleware'),
    "counterfoil": ("Counterfoil", "the same agent, with @effect on its tools"),
}


def tell(*, as_json: bool) -> Code:
    line = _say_nothing if as_json else terminal.line
    line(f'A customer writes: "{REQUEST}".')
    line("The model is scripted. The shop is a stand-in in another process, and does not drop repeats.")
    counted: dict[str, Any] = {}
    with TemporaryDirectory(prefix="counterfoil-demo-") as folder:
        for side, (title, how) in _SIDES.items():
            line()
            line((title, "bold"), (f" ({how})", "dim"))
            with staged(Path(folder, side)) as stage:
                ended = play(f"{side}_until_killed", stage, lambda text: line(f"  {text}"), kill=True)
                play(f"{side}_afterwards", stage, lambda text: line(f"  {text}"), kill=False)
                counted[side] = {**stage.shop_counts(), "first_exit_code": ended}
    if as_json:
        documents.emit(counted)
    else:
        _conclude(counted)
    return Code.DONE if counted["counterfoil"]["refunds"] == counted["counterfoil"]["mails"] == 1 else Code.FAILED


def _conclude(counted: dict[str, Any]) -> None:
    def row(side: str) -> list[terminal.Part]:
        counts = counted[side]
        style = "green" if counts["refunds"] == 1 else "bold red"
        paid = f"{counts['refunded_cents'] / 100:.2f}"
        return [_SIDES[side][0], (str(counts["refunds"]), style), (paid, style), str(counts["mails"])]

    terminal.line()
    terminal.table(("What the shop counted", "Refunds", "Paid out", "Mails"), map(row, _SIDES))
    terminal.line()
    terminal.line("To see it in the console: ", ("counterfoil demo --serve", "bold"))
    terminal.line("To get this desk as a project of your own: ", ("counterfoil init desk", "bold"))


def _say_nothing(*parts: terminal.Part) -> None:
    """Print nothing, so that with --json standard output holds the counts alone."""
