"""The route that the bank calls when a transfer is over. `counterfoil serve` serves it beside its own."""

from fastapi import FastAPI, HTTPException, Request
from standardwebhooks import Webhook, WebhookVerificationError
from suppliers import SECRET

from counterfoil import Applied, AsyncApp, Declined, Principal

BANK = Principal("bank", roles={"service"})  # It can complete effects, and read nothing.

app = FastAPI()
ledger = AsyncApp({})  # With no graph it only records, and the server carries the run on.


@app.post("/bank", status_code=204)
async def receive(request: Request) -> None:
    try:
        transfer = Webhook(SECRET).verify(await request.body(), dict(request.headers))
    except WebhookVerificationError:
        raise HTTPException(401, "The signature is not the bank's.") from None
    outcome = Applied(transfer) if transfer["status"] == "paid" else Declined("The bank declined the card.")
    await ledger.complete(transfer["reference"], outcome, effect="charge", by=BANK, wait=False)
