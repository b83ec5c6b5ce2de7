import pytest
from judging import save_classifier


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Evaluations are saved under the working folder, and no real key is ever sent."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("reward-model"), ["reward"])
