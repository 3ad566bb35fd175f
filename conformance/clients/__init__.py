"""Real front ends and clients, driven against a served agent."""
