"""The bundled traces. Installed as `difftest_traces`."""
