import pytest

from tests.support.process import Process

from .calls import forked
from .install import Card, environment


@pytest.fixture(scope="package")
def on_cards():
    """on_cards(function, *arguments, **variables) is `forked` on four unlike cards."""
    process = Process(environment(Card((89, 80, 90, 89), (100, 1, 300, 400), gpus=4)))
    yield lambda *arguments, **variables: process.call(forked, *arguments, **variables)
    process.close()
