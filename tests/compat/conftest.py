import pytest

from redink.compat.openenv.server import import_openenv


@pytest.fixture(scope="session")
def openenv_without_gradio():
    """Before a test imports it for itself."""
    import_openenv()
