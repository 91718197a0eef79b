"""Triton's interpreter spends most of its time on two things that no test needs."""

import dataclasses

from triton.runtime import interpreter


def speed_up_interpreter():
    # It checks every integer operation for overflow, and throws the result away unless debugging is on.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches triton.language again for each call of a device function, although the launch has done so.
    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_this_launch = {}

    def patch_once(function):
        key = function.__module__.startswith("triton")
        if key not in patched_this_launch:
            patched_this_launch[key] = patch_language(function)
        return patched_this_launch[key]

    def run_grid_afresh(self, *args, **kwargs):
        patched_this_launch.clear()
        return run_grid(self, *args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = run_grid_afresh
