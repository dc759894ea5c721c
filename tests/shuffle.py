"""A plugin that shuffles the cases."""

import random

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    random.Random(0).shuffle(items)
