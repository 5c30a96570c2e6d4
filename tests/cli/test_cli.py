"""The `nnmod` command."""

import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import lmdb
import numpy as np
import onnx
import pytest
import scipy.io
from torch7_writer import Lua, serialize

import nnmod as nn
from nnmod.caffe import schema
from nnmod.cli import main

ROOT = Path(__file__).parents[2]
NET = "nets/plain.prototxt"
WEIGHTS = "weights/plain.caffemodel"
DEPLOY = """input: "x" input_dim: [2, 1, 8, 8]
layer { name: "conv1" type: "Convolution" bottom: "x" top: "y"
  convolution_param { num_output: 3 kernel_size: 3 } }
"""


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(ROOT / "tests" / "reference" / "caffe" / "solvers.zip") as archive:
        archive.extractall()
    Path("deploy.prototxt").write_text(DEPLOY)
    nn.save("model.h5", nn.Sequential(nn.Linear(4, 3), nn.Tanh()))


@pytest.fixture
def run_command(capsys):
    def run_and_capture(line, status=0):
        try:
            actual_status = main(line.split())
        except SystemExit as exit_request:
            actual_status = exit_request.code
        text = "".join(capsys.readouterr())
        assert actual_status == status, text
        return text

    return run_and_capture


def test_train_resumes_from_snapshot(run_command):
    run_command("train --solver log_example.prototxt")
    log = run_command("train -solver log_example.prototxt -snapshot=example_iter_10.solverstate")
    assert re.findall(r"Iteration (\d+), lr", log) == ["10", "15"]


def test_test_command_matches_forward_passes(run_command):
    net = nn.caffe.load_net(NET, WEIGHTS)
    means = dict(zip(net.outputs, np.mean([net.forward() for _ in range(3)], axis=0), strict=True))
    log = run_command(f"test -model {NET} --weights {WEIGHTS} -iterations 3")
    assert float(re.findall(r"\] accuracy = (\S+)", log)[0]) == pytest.approx(
        means["accuracy"], 1e-5
    )
    assert float(re.findall(r"\] Loss: (\S+)", log)[0]) == pytest.approx(means["loss"], 1e-5)
    assert "Batch 2, accuracy = " in log


@pytest.mark.parametrize("model", [NET, "deploy.prototxt"])
def test_time_reports_each_layer(run_command, model):
    log = run_command(f"time --model {model} --iterations 2")
    assert re.search(r"conv1\tforward: \S+ ms\.\n.*conv1\tbackward: \S+ ms\.", log)
    assert "Average Forward-Backward" in log
    assert "Average InferenceSession pass" in log


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_takes_a_snapshot_and_stops(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    settings = f'net: "{NET}" lr_policy: "fixed" base_lr: 0.01 max_iter: 2000000000 display: 1000'
    Path("long.prototxt").write_text(settings + " snapshot_after_train: false")
    command = [sys.executable, "-m", "nnmod", "train", "-solver", "long.prototxt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("lr = " in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert "stopped early" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    (state,) = Path().glob("long_iter_*.solverstate")
    solver = nn.caffe.get_solver("long.prototxt")
    solver.restore(state)
    assert solver.iter > 0 and process.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("deploy.prototxt", r"conv1.*\(2, 3, 6, 6\)"),
        (f"{WEIGHTS} --model deploy.prototxt --input-shape 1,1,4,4", r"conv1.*\(1, 3, 2, 2\)"),
        (NET, "accuracy"),
        ("adam.prototxt", 'type: "Adam"'),
        (WEIGHTS, r"conv1:\n  0: float32 \(3, 1, 3, 3\)"),
        ("snapshots/resume_adadelta_hdf5_iter_8.solverstate.h5", "iter: 8"),
        ("data/train_0.h5", r"inputs: data; targets: label, tags\n\d+ samples"),
        ("data/train_list.txt", r"\d+ samples"),
        ("model.h5", r"Linear\(4 -> 3\)(?s:.*)15 parameters"),
        ("model.h5 --input-shape 5,4", r"Tanh +\(5, 3\)"),
    ],
)
def test_inspect_describes_file(run_command, arguments, expected):
    assert re.search(expected, run_command(f"inspect {arguments}"))


def test_inspect_reads_idx_blob_table_and_lmdb(run_command):
    Path("images").write_bytes(bytes([0, 0, 8, 2, 0, 0, 0, 3, 0, 0, 0, 1, 7, 8, 9]))
    assert "3 samples" in run_command("inspect images")
    nn.caffe.write_blob("mean.binaryproto", np.arange(3))
    assert "float32 (3,), from 0 to 2" in run_command("inspect mean.binaryproto")
    nn.save("table.h5", {"note": "\x1b[2J", "x": np.ones(2)})
    assert "\x1b" not in run_command("inspect table.h5")
    with lmdb.open("db") as database, database.begin(write=True) as records:
        datum = schema.create_message("Datum", channels=1, height=1, width=2, data=b"ab")
        records.put(b"0", datum.SerializeToString())
    assert "LMDB of 1 records" in run_command("inspect db")


def test_convert_caffe_net_to_h5(run_command):
    run_command(f"convert {WEIGHTS} out.h5 --model deploy.prototxt")
    x = np.linspace(0, 1, 20).reshape(1, 1, 4, 5)
    expected = nn.caffe.load_net("deploy.prototxt", WEIGHTS).forward(x)
    np.testing.assert_equal(nn.load("out.h5").forward(x), expected)


@pytest.mark.parametrize("source", ["model.t7", "checkpoint.t7", "model.mat"])
def test_torch7_and_matconvnet_models_are_inspected_and_converted(run_command, source):
    onnxruntime = pytest.importorskip("onnxruntime")
    filters = np.float32([[2, -1]])
    x = np.arange(36, dtype=np.float32).reshape(3, 2, 2, 3)
    sizes = {"nInputPlane": 2, "nOutputPlane": 1, "kW": 1, "kH": 1}
    model = Lua("nn.SpatialConvolutionMM", weight=filters, bias=np.float32([5]), **sizes)
    Path("model.t7").write_bytes(serialize(model))
    Path("checkpoint.t7").write_bytes(serialize({"model": model, "epoch": 3}))
    layers = [{"type": "conv", "filters": filters.reshape(1, 1, 2, 1), "biases": np.float32([5])}]
    scipy.io.savemat("model.mat", {"net": {"layers": layers}})

    assert "3 parameters" in run_command(f"inspect {source}")
    assert "(4, 1, 2, 3)" in run_command(f"inspect {source} --input-shape 4,2,2,3")
    run_command(f"convert {source} out.h5")
    run_command("convert out.h5 again.onnx --input-shape 1,2,2,3")
    run_command(f"convert {source} out.onnx --input-shape 1,2,2,3")
    assert re.search(
        r"input %input\[FLOAT, Nx2x2x3\]\n.* = Conv\(", run_command("inspect out.onnx")
    )
    for target in ("out.onnx", "again.onnx"):
        (y,) = onnxruntime.InferenceSession(target).run(None, {"input": x})
        np.testing.assert_allclose(y, 2 * x[:, :1] - x[:, 1:] + 5)


def test_onnx_input_shape_defaults_to_the_prototxt(run_command):
    run_command(f"convert {WEIGHTS} out.onnx --model deploy.prototxt")
    assert "output %y[FLOAT, Nx3x6x6]" in run_command("inspect out.onnx")


def test_stage_selects_the_net_to_inspect_or_convert(run_command):
    input_layer = """layer { name: "x" type: "Input" top: "x" include { stage: "deploy" }
      input_param { shape { dim: [2, 1, 8, 8] } } }"""
    Path("staged.prototxt").write_text(input_layer + DEPLOY.partition("\n")[2])
    assert "left out by their include or exclude rules" in run_command("inspect staged.prototxt", 1)
    assert "(2, 3, 6, 6)" in run_command("inspect staged.prototxt --stage deploy")
    run_command(f"convert {WEIGHTS} out.onnx --model staged.prototxt --stage deploy")


def test_fixed_batch_exports_a_batch_dependent_model(run_command):
    nn.save("fixed.h5", nn.Sequential(nn.Transpose((0, 1)), nn.Linear(3, 2)))
    assert "add --fixed-batch" in run_command("convert fixed.h5 out.onnx --input-shape 3,5", 1)
    run_command("convert fixed.h5 out.onnx --input-shape 3,5 --fixed-batch")
    assert "output %output[FLOAT, 5x2]" in run_command("inspect out.onnx")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("train", 2, "--solver"),
        ("train --solver adam.prototxt --gpu 0,1", 2, "an integer of at least 0"),
        ("train --solver adam.prototxt --gpu 99", 1, "CuPy"),
        ("train --solver absent", 1, "No such file.*absent"),
        (f"train --solver {NET}", 1, "plain.prototxt, line 1"),
        ("train --solver adam.prototxt --weights a --snapshot b", 1, "not both"),
        (f"test --model {NET} --weights weights/multilabel.caffemodel", 1, "multilabel"),
        ("inspect absent", 1, "No such file"),
        ("inspect data", 1, "is a directory"),
        ("inspect empty.onnx", 1, "not an ONNX model"),
        ("inspect model.h5 --input-shape 5x4", 2, "sizes like 1,3,32,32"),
        (f"inspect {WEIGHTS} --input-shape 1,1,4,4", 1, "--model"),
        ("convert model.h5 out.h5 --stage a", 1, "a net's prototxt"),
        ("inspect adam.prototxt --level 1", 1, "a net's prototxt"),
        ("convert model.h5 directory.h5", 1, "is a directory"),
        ("inspect model.h5 --input-shape 5,5", 1, r"expected \(N, 4\)"),
        ("inspect model.h5 --picture a.png", 1, "for datasets"),
        (f"convert {WEIGHTS} out.h5", 1, "--model"),
        ("inspect data/train_0.h5 --picture data/train_0.h5", 1, "would replace"),
        ("inspect adam.prototxt --input-shape 1,2", 1, "one model"),
        ("convert deploy.prototxt out.onnx", 1, "add --model deploy.prototxt"),
        ("convert model.h5 out.h5 --fixed-batch", 1, "for a .onnx"),
        ("convert model.h5 out.pt", 1, ".h5, or a .onnx"),
        ("convert model.h5 out.onnx", 1, "--input-shape"),
        ("convert model.h5 ./model.h5", 1, "the source itself"),
        ("convert model.h5 absent/out.h5", 1, "does not exist"),
    ],
)
def test_user_error_is_one_line(run_command, line, status, message):
    Path("empty.onnx").touch()
    Path("directory.h5").mkdir()
    assert re.fullmatch(f"nnmod.*error: .*({message}).*\n", run_command(line, status))


@pytest.mark.parametrize(
    "target", ["data/train_0.h5", "arrays.h5", "keras.hdf5", "notes.h5", "notes.onnx"]
)
def test_convert_does_not_overwrite_a_file_that_is_not_a_model(run_command, target):
    nn.save("arrays.h5", {"measurements": np.ones(3)})
    with h5py.File("keras.hdf5", "w") as file:
        file["model_weights/kernel"] = np.ones(3)
    for name in ("notes.h5", "notes.onnx"):
        Path(name).write_text("not a model")
    expected = Path(target).read_bytes()
    assert "not overwritten" in run_command(f"convert model.h5 {target} --input-shape 1,4", 1)
    assert Path(target).read_bytes() == expected


@pytest.mark.parametrize("target", ["out.h5", "out.onnx"])
def test_convert_replaces_an_empty_file_or_a_model(run_command, target):
    Path(target).touch()
    for _ in range(2):
        assert run_command(f"convert model.h5 {target} --input-shape 1,4") == f"Wrote {target}\n"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("convert model.h5 \x1b[2J.h5", 0),
        ("inspect escape.prototxt", 0),
        ("time --model escape.prototxt --iterations 1", 0),
        ("inspect \x1b[2J.txt --level 1 --input-shape 1", 1),
        ("inspect model.h5 \x1b[2J", 2),
    ],
)
def test_control_characters_are_escaped(run_command, line, status):
    Path("escape.prototxt").write_text(DEPLOY.replace("conv1", r"\033[2J"))
    output = run_command(line, status)
    assert r"\x1b[2J" in output
    assert "\x1b" not in output


def test_outputs_select_blobs_and_none_frees_axes(run_command):
    nn.caffe.load_net("deploy.prototxt").save("deploy.caffemodel")
    head = 'layer { name: "head" type: "Unknown" bottom: "y" top: "z" }'
    Path("forked.prototxt").write_text(DEPLOY + head)
    flags = "--model forked.prototxt --outputs y --input-shape 1,1,None,?"
    run_command(f"convert deploy.caffemodel a.onnx {flags}")
    graph = onnx.load("a.onnx").graph
    assert [output.name for output in graph.output] == ["y"]
    axes = graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param for axis in axes] == ["N", "", "x_2", "x_3"]


def test_outputs_select_blobs_of_a_saved_net(run_command):
    tail = 'layer { name: "tail" type: "TanH" bottom: "y" top: "z" }'
    Path("longer.prototxt").write_text(DEPLOY + tail)
    nn.save("net.h5", nn.caffe.load_net("longer.prototxt"))
    run_command("convert net.h5 a.onnx --outputs z,y")
    assert [output.name for output in onnx.load("a.onnx").graph.output] == ["z", "y"]
    assert "'typo'" in run_command("convert net.h5 a.onnx --outputs typo", status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "convert model.h5 a.onnx --input-shape 1,4 --outputs y",
            "neither a blob nor a named layer",
        ),
        ("convert model.h5 a.h5 --outputs y", "--model or a .onnx target"),
        ("convert model.h5 a.h5 --input-shape None,4", "only for a .onnx target"),
        ("inspect model.h5 --outputs y", "only with a net's prototxt"),
        ("inspect model.h5 --raw", "only for Torch7 and MATLAB"),
    ],
)
def test_inapplicable_flag_is_rejected(run_command, line, message):
    assert message in run_command(line, status=1)


def test_raw_converts_a_file_with_unsupported_classes(run_command):
    Path("a.t7").write_bytes(serialize(Lua("nn.Unknown", weight=np.ones(2))))
    run_command("convert a.t7 a.h5 --raw")
    np.testing.assert_equal(nn.load("a.h5"), {"__typename": "nn.Unknown", "weight": np.ones(2)})
