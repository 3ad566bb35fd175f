"""An approver's whole way: a real mail, its link, the real provider, a changed amount, and the shop's answer."""

import pytest
from playwright.sync_api import expect

from counterfoil import current, effect
from counterfoil.templates.desk.desk import shop, standin
from tests.keeping.whole import ONLY_IN_FULL
from tests.support.agents import agent, call
from tests.support.identity_provider import IdentityProvider
from tests.support.inboxes import Mailbox
from tests.web.pages import ASK, PHONE, WIDE, button


def desks():
    """The shop will refund up to $480 on order A1, and $24 on A2."""

    @effect(
        key="{order}",
        approve=True,
        role="finance",
        editable="cents",
        declines=shop.Refused,
        summary=lambda order, cents: f"Refund ${cents / 100:.2f} on order {order}",
    )
    def refund(order: str, cents: int) -> shop.Receipt:
        """Refund an order."""
        return shop.refund(order, cents, current().idempotency_key)

    return {order: agent([refund], call("refund", order=order, cents=12000), "Goodbye") for order in ("A1", "A2")}


@pytest.mark.slow
@pytest.mark.parametrize("screen", [PHONE, pytest.param(WIDE, marks=ONLY_IN_FULL)], ids=["phone", "wide"])
def test_she_changes_the_amount_and_sees_it_paid_or_refused(
    screen, serve_on, sqlite_db, open_page, serious_faults, tmp_path, monkeypatch
):
    with IdentityProvider() as provider, Mailbox() as mailbox, standin.running(tmp_path / "shop.db") as shop_url:
        monkeypatch.setenv("SHOP_URL", shop_url)
        provider.add("dana", "Finance team")
        server = serve_on(sqlite_db, desks, env={"SHOP_URL": shop_url})
        provider.connect(server, COUNTERFOIL_NOTICE_URLS=mailbox.address("dana@example.com"))
        customer = server.http(server.key("carl"))

        def approve_less(order, mail_number):
            customer.post("/v1/runs", json={**ASK, "graph": order}).raise_for_status()
            mail, before = mailbox.mail(mail_number), shop.counts()
            assert mail["Subject"] == f"Approval needed: “Refund $120.00 on order {order}”"
            page = open_page(server, provider=provider, **screen)
            page.goto("about:blank")
            page.set_content(mail.get_body(["html"]).get_content())
            page.get_by_role("link").click()
            provider.sign_in(page, "dana")

            card = page.get_by_role("article")
            expect(card.get_by_role("heading").first).to_have_text(f"Refund $120.00 on order {order}")
            button(card, "Change it").click()
            card.get_by_label("Cents").fill("9000")
            assert shop.counts() == before  # Neither the link nor the sign-in has decided anything.
            button(card, "Approve with this change").click()
            return page, card

        page, card = approve_less("A1", 1)
        expect(card.locator(".outcome.good strong")).to_have_text("Done")
        expect(card.get_by_role("heading").first).to_have_text("Refund $90.00 on order A1")
        expect(card.locator(".outcome")).to_be_in_viewport()
        assert shop.counts() == {"refunds": 1, "refunded_cents": 9000, "mails": 0}
        assert serious_faults(page) == []

        page, card = approve_less("A2", 2)
        expect(card.locator(".outcome.bad strong")).to_have_text("The service refused it")
        expect(card.locator(".outcome")).to_contain_text("At most 2400 cents can be refunded on order A2.")
        expect(card.locator(".outcome")).to_be_in_viewport()
        assert shop.counts() == {"refunds": 1, "refunded_cents": 9000, "mails": 0}
        assert serious_faults(page) == []
        assert len(mailbox.mails) == 2
