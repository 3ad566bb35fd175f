"""An inventory as an MCP server. Its rules hold for every client, because they are enforced here."""

from typing import Annotated

import stock
from fastmcp import FastMCP
from pydantic import Field
from stock import Adjustment, Item

from counterfoil import Applied, Declined, NeverApplied, current, effect, govern

APPROVAL_ABOVE = 100
MOST = 1_000_000

ItemId = Annotated[int, Field(ge=1, lt=2**53)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
Count = Annotated[int, Field(ge=0, le=MOST)]
Change = Annotated[int, Field(ge=-MOST, le=MOST, description="Units to add, or to take if it is negative.")]
# An id and not free text: it is part of the key, and a model would word its reason differently each time.
Reference = Annotated[
    str,
    Field(
        pattern=r"^[A-Z]+:[A-Za-z0-9_-]+$",
        max_length=100,
        description="The document behind the change, such as ORDER:1042 or DELIVERY:77.",
    ),
]

stock.prepare()
mcp = FastMCP("inventory")
govern(mcp)


def find_item() -> Applied[Item] | NeverApplied:
    if (created := stock.audited(current().idempotency_key)) is None:
        return NeverApplied()
    [item] = stock.items(created.item_id)
    return Applied(item.model_copy(update={"quantity": created.quantity}))


@mcp.tool
@effect(key="{name}", lookup=find_item, declines=stock.Refusal)
def create_item(name: Name, category: Name, quantity: Count = 0, reorder_level: Count = 0) -> Item:
    """Add an item. Its stock counts as low at `reorder_level` or below."""
    return stock.create(name, category, quantity, reorder_level, current().principal.id, current().idempotency_key)


def movement(item_id: int, change: int, reference: str) -> str:
    """An order takes an item once, and may bring it back once."""
    return f"{item_id} {'out' if change < 0 else 'in'} {reference}"


def objection(change: int, reference: str) -> str | None:
    if change == 0:
        return "An adjustment of zero changes nothing."
    if change < 0 and not reference.startswith("ORDER:"):
        return "A reduction must cite an order, as in ORDER:1042."
    return None


def needs_manager(change: int, reference: str) -> bool:
    """Nobody is asked about a call that would be declined anyway."""
    return change < -APPROVAL_ABOVE and objection(change, reference) is None


def find_adjustment() -> Applied[Adjustment] | NeverApplied:
    """A change and its audit row commit together, so where there is no row there was no change."""
    adjustment = stock.audited(current().idempotency_key)
    return Applied(adjustment) if adjustment else NeverApplied()


@mcp.tool
@effect(key=movement, approve=needs_manager, role="manager", lookup=find_adjustment, declines=stock.Refusal)
def adjust_stock(item_id: ItemId, change: Change, reference: Reference) -> Adjustment:
    """Add to an item's stock or take from it. Taking needs an ORDER:, and over 100 units a manager's approval."""
    if why := objection(change, reference):
        raise Declined(why, code="against_the_rules")
    return stock.adjust(item_id, change, reference, current().principal.id, current().idempotency_key)


@mcp.tool(annotations={"readOnlyHint": True})
def list_items(item_id: ItemId | None = None, category: Name | None = None, low_stock: bool = False) -> list[Item]:
    """List the items that meet every filter given: an id, a category, or being low on stock."""
    return stock.items(item_id, category, low_stock)


if __name__ == "__main__":
    mcp.run(show_banner=False)
