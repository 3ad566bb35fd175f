"""Replays recorded airline support conversations while killing the agent, and checks what the airline received.

The conversations are from tau-bench, by Sierra, under the MIT licence. They are not part of this project.

They were recorded with GPT-4o. Each customer message is one run of `create_agent`, whose model gives the recorded
replies, and the six writing tools are keyless effects behind approval. `kills` has the plan of kills.
"""
