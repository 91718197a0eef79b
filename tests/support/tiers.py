import pytest


def in_ci(cases, *kept):
    """A slow test's cases, of which CI runs only `kept`."""
    return [case if case in kept else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
