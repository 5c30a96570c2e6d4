"""Writing and restoring a solver's snapshots."""

from pathlib import Path

import numpy as np
import pytest
from prototxt_writer import SGD_SETTINGS, TIED_NET, create_solver

from nnmod.caffe.files import binary


@pytest.mark.parametrize("solver_type", ["SGD", "AdaDelta", "Adam"])
@pytest.mark.parametrize("snapshot_format", ["HDF5", "BINARYPROTO"])
def test_resumed_run_is_exact_after_moving_the_snapshot(solver_type, snapshot_format):
    settings = f'{SGD_SETTINGS} type: "{solver_type}" '
    settings += f'snapshot_format: {snapshot_format} snapshot_prefix: "out"'
    Path("out").mkdir()
    first = create_solver(settings)
    first.step(3)
    state = Path(first.snapshot()[1])
    assert state.name.startswith("solver_iter_3.solverstate")
    Path("out").rename("moved")
    second = create_solver(settings)
    second.restore("moved" / Path(state.name))
    assert first.step(2) == second.step(2)
    np.testing.assert_equal(first.net.params, second.net.params)


def test_missing_snapshot_directory_raises_before_training():
    solver = create_solver(SGD_SETTINGS + 'max_iter: 5 snapshot_prefix: "absent/run"')
    with pytest.raises(
        OSError, match=r"solver\.prototxt, line 1: cannot write snapshots in absent"
    ):
        solver.solve()
    assert solver.iter == 0


@pytest.mark.parametrize("extra_settings", ['type: "Adam"', "snapshot_diff: true"])
def test_snapshot_over_the_binary_limit_is_written_as_hdf5(monkeypatch, capsys, extra_settings):
    monkeypatch.setattr(binary, "MAX_FILE_BYTES", 100)
    settings = f"{SGD_SETTINGS} max_iter: 2 {extra_settings}"
    first = create_solver(settings)
    first.solve()
    log = capsys.readouterr().err
    assert log.index("Snapshots are written as HDF5") < log.index("Solving")
    second = create_solver(settings)
    second.restore("solver_iter_2.solverstate.h5")
    assert first.step(2) == second.step(2)


def test_layer_name_that_hdf5_cannot_store_raises_before_training():
    net = TIED_NET.replace('name: "b"', 'name: "/b"')
    solver = create_solver(f"{SGD_SETTINGS} max_iter: 2 snapshot_format: HDF5", net)
    with pytest.raises(ValueError, match=r"line 1: the layer names \['/b'\] cannot be stored"):
        solver.solve()
    assert solver.iter == 0
