"""Real front ends and clients, driven against a served agent.

Each chats, answers a question, approves, edits, rejects, decides two approvals of one turn and carries on after a
reload. A stale tab of each then tries to approve an action that it never showed. Hooks are rendered by React in a
simulated window. Agent Chat UI and Agent Inbox are not run themselves: their calls are made through the SDK version
that each locks.
"""
