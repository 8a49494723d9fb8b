"""Cuts a model into the engine's layers by running its own `forward` on every stage. docs/python.md explains how."""
