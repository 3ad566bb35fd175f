"""Generates small programs, runs each through pauses and kills, and checks what reached the service."""
