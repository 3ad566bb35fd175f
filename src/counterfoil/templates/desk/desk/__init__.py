"""A support desk that looks up orders, refunds them and mails the customer."""
