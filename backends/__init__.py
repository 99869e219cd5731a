"""The adapters that ship with difftest. Installed as `difftest_backends`, and found through entry points."""
