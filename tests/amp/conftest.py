import pytest

from ampfx import amp


@pytest.fixture(autouse=True)
def amp_starts_afresh():
    amp._amp_state.__init__()
    yield
    amp._amp_state.__init__()
