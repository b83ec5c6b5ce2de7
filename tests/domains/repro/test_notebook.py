import json

import nbformat
from nbclient import NotebookClient


def test_the_notebook_trains_with_ppo_and_plots_what_the_run_logged(
    request, tiny_model, tmp_path, monkeypatch
):
    notebook = nbformat.read(request.config.rootpath / "examples" / "repro_ppo.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += (
        f"\nMODEL, SFT_STEPS, PPO_STEPS, EPISODES, HELD_OUT = {str(tiny_model)!r}, 1, 2, 4, 1"
    )
    plotted = (
        "print(trained.path.resolve(), [list(map(float, p.lines[0].get_ydata())) for p in panels], sep='\\n')"
    )
    notebook.cells.append(nbformat.v4.new_code_cell(plotted))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    NotebookClient(
        notebook, timeout=600, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    run, curves = outputs[-1].text.splitlines()
    logged = [json.loads(line) for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()]
    assert len(logged) == 2 and "algorithm: ppo" in (tmp_path / run / "config.yaml").read_text()
    assert json.loads(curves) == [[row[name] for row in logged] for name in ("reward", "loss")]
