"""For the tests of programs that use Counterfoil."""

from counterfoil.testing.model import ScriptedModel
from counterfoil.testing.ungated import ungated

__all__ = ["ScriptedModel", "ungated"]
