import pytest
from support.servers import in_process
from support.tiny import THINKING


@pytest.fixture(scope="session")
def client(tiny):
    with in_process(tiny()) as client:
        yield client


@pytest.fixture(scope="session")
def thinker(tiny):
    with in_process(tiny(template=THINKING)) as client:
        yield client
