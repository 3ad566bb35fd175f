"""Two effects on the stand-in service. `then` runs after the request has arrived, and may raise."""

from counterfoil import Applied, NotSeen, current, effect


def make_refund(service, key="{order}", then=lambda: None, **options):
    send = service.send_deduplicated if options.get("dedupe_window") else service.send

    @effect(key=key, **options)
    def refund(order: str, cents: int) -> dict:
        """Refund an order."""
        receipt = send("refund", current().idempotency_key, order=order, cents=cents)
        then()
        return receipt

    return refund


def make_mail(service, key=None, then=lambda: None, **options):
    @effect(key=key, **options)
    def mail(to: str) -> dict:
        """Mail someone."""
        receipt = service.send("mail", current().idempotency_key, to=to)
        then()
        return receipt

    return mail


def finder(service, missing=NotSeen):
    def lookup():
        receipt = service.find(current().idempotency_key)
        return Applied(receipt) if receipt else missing()

    return lookup
