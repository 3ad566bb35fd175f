"""Events, stream parts, spans and webhooks: what others read or are sent."""
