"""The Model Context Protocol: others' tools under our rules, and our rules in a server of the user's."""
