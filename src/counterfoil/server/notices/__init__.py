"""Telling people, by chat or mail, of what waits for them. Only a server that has a channel imports this."""
