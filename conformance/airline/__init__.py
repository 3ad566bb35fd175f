"""Replays recorded airline support conversations while killing the agent, and checks what the airline received.

The conversations are from tau-bench, by Sierra, under the MIT licence. They are not part of this project.
"""
