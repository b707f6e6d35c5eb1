"""The engine info: an engine's layers, inputs and outputs."""
