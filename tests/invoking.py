"""A request that calls any function in a worker."""

import importlib

from difftest.worker.requests import Request


class Invoke(Request):
    def __init__(self, module, function, *args):
        self.module, self.function, self.args = module, function, args

    def answer(self, service):
        return getattr(importlib.import_module(self.module), self.function)(*self.args)
