import pytest

import bdh
from bdh.runtime.download import model_file


@pytest.fixture
def hub_model():
    """Gives back a model's name once its config is at hand, and skips where the hub is out of reach."""

    def fetch(name):
        try:
            model_file(name, "config.json")
        except bdh.Error as error:
            pytest.skip(str(error))
        return name

    return fetch
