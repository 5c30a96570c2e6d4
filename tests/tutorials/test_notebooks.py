"""Executes the notebooks. As a script, it also stores the new outputs in them."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted(
    (ROOT / "tutorials").glob("*.ipynb"), key=lambda path: int(path.name.partition("-")[0])
)
MAX_NOTEBOOK_BYTES = 200_000
COMPILE_NOTICE = re.compile(r"nnmod: compiling kernels.*\n")  # printed only while the cache is cold

# The claims in each notebook's prose, as assertions on its variables.
CLAIMS = {
    "1-getting-started": ["is_same_step", "accuracy > 0.93", "losses[-1] < losses[0] / 5"],
    "2-supervised-learning": [
        "difference < 1e-6 and abs(loop_loss - batch_loss) < 1e-5",
        "abs(loop_loss - np.log(10)) < 0.15",
        "abs(loop_losses[0] - batch_losses[0]) < 1e-3",
        "confusion.totalValid > 0.96",
    ],
    "3-your-own-parts": [
        "max(input_error, weight_error, loss_error, closure_error) < 1e-6",
        "incorrect_error > 0.01",
        "auto_difference < 1e-5 and auto_loss_difference < 1e-12",
        "0.7 < coverage < 0.9",
        "not np.allclose(model[1].weight, 1, atol=0.1)",
    ],
    "4-optimizers": [
        "max(evaluation_counts['CG'], evaluation_counts['L-BFGS'])"
        " < min(evaluation_counts['CMA-ES'], evaluation_counts['SciPy Nelder-Mead'])",
        "evaluation_counts['CMA-ES'] < evaluation_counts['SGD']",
        "evaluation_counts['SGD'] == evaluation_counts['Adam'] == np.inf",
        "set(sorted(final_losses, key=final_losses.get)[:2]) == {'L-BFGS', 'SciPy L-BFGS-B'}",
        "final_losses['CMA-ES'] > 2",
        "min(fit_losses, key=fit_losses.get) == 'Levenberg-Marquardt'",
        "eigenvalues[0] > 4 * eigenvalues[-1] > 0",
    ],
    "5-fit-and-model": [
        "is_identical and is_unchanged and difference < 1e-5",
        "error < 0.06 and abs(error - stats['val'][-1]['top1err']) < 1e-6",
        "stats['val'][-1]['objective'] < stats['train'][-1]['objective']",
        "tuned_error < scratch_error",
        "accuracy > 0.95",
    ],
    "6-hdf5-and-caffe": [
        "not valid_report.warnings and len(invalid_report.warnings) == 2",
        "'scrambled' in str(invalid_report)",
        "test_metrics[-1]['accuracy'] > 0.95",
        "is_correct.all(axis=1).mean() > 0.9",
    ],
    "7-sequences-and-graphs": [
        "accuracies[0] < 0.6 and accuracies[-1] > 0.93",
        "parameters.size == encoder.getParameters()[0].size",
        "embedding_accuracy > max(0.9, pixel_accuracy + 0.05)",
    ],
    "8-old-models-and-onnx": [
        "optimState['evalCounter'] == 4",
        "import_error < 1e-5 and export_error < 1e-5",
        "accuracy_before < 0.6 and accuracy_after > 0.93",
        "len(detections) == 3 and detector_error < 1e-4",
        "abs(detections[:, None, 3:] - expected_boxes).max(2).min(0).max() < 0.06",
    ],
    "9-character-gpt": [
        "len(long_prompt) > 10 * CONTEXT_LENGTH and completion == ' We gave Dora a new lamp.'",
        "valid_fraction > 0.9",
    ],
    "10-fine-tuning": [
        "import_error < 1e-5 and is_trunk_unchanged",
        "max(errors['frozen trunk'], errors['then unfrozen']) < errors['from scratch']",
    ],
}


def execute_notebook(path):
    """Run the notebook beside a copy of tutorials/data, assert its claims, and return it."""
    notebook = nbformat.read(path, as_version=4)
    claims = CLAIMS.get(path.stem, [])
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {claim}") for claim in claims]
    # Without MPLBACKEND the kernel draws inline, as it does for a reader.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as temporary:
        working_directory = Path(root, "tutorials")
        shutil.copytree(ROOT / "tutorials" / "data", working_directory / "data")
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        environment |= {"PYTHONPATH": str(ROOT), "TMPDIR": temporary}
        client.execute(cwd=str(working_directory), env=environment)
        assert os.listdir(working_directory) + os.listdir(temporary) == ["data"], "leftover files"
        assert temporary not in nbformat.writes(notebook), "an output contains a temporary path"
    del notebook.cells[len(notebook.cells) - len(claims) :]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                o for o in cell.outputs if not COMPILE_NOTICE.fullmatch(o.get("text", ""))
            ]
    return notebook


def check_outputs(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr", output
        text = output.get("text") or output.data["text/plain"]
        assert "\r" not in text and str(ROOT) not in text and sys.prefix + os.sep not in text
        assert not text.startswith("<Figure") or "image/png" in output.data
    assert len(json.dumps(notebook)) < MAX_NOTEBOOK_BYTES


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_claims_hold(path):
    check_outputs(execute_notebook(path))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_are_clean(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    check_outputs(notebook)


def test_every_notebook_is_listed_and_has_claims():
    assert [path.stem for path in NOTEBOOKS] == list(CLAIMS)
    index = (ROOT / "tutorials" / "README.md").read_text(encoding="utf-8")
    assert all(f"({path.name})" in index for path in NOTEBOOKS)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        notebook = execute_notebook(path)
        check_outputs(notebook)
        nbformat.write(notebook, path)
        print(path.name)
