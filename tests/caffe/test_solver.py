"""Solver behaviour that the reference values from Caffe do not cover."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from prototxt_writer import SGD_SETTINGS, TIED_NET, create_solver, format_layer

import nnmod as nn
from nnmod import caffe
from nnmod.caffe import files
from nnmod.caffe.layers.losses import SoftmaxWithLoss


def test_step_replays_the_traced_graph(monkeypatch):
    solver = create_solver()
    first = solver.step(1)
    monkeypatch.setattr(SoftmaxWithLoss, "_compute_gradient", None)
    assert solver.step(5) < first


def test_random_seed_makes_a_run_reproducible():
    losses = [create_solver(f"{SGD_SETTINGS} random_seed: {seed}").step(2) for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]


def test_freezing_and_casting_between_steps_take_effect():
    solver = create_solver(SGD_SETTINGS + "weight_decay: 0.1")
    solver.step(2)
    nn.freeze(solver.net, "b", "bias").double()
    before = [blobs[1].copy() for blobs in solver.net.params.values()]
    solver.step(2)
    assert (solver.net.params["a"][1] != before[0]).all()
    assert (solver.net.params["b"][1] == before[1]).all()


def test_invalid_label_raises_before_the_update():
    solver = create_solver(labels=(1, 2, 3, 1))
    with pytest.raises(ValueError, match=r"layer 'loss': got the label 3.*subtract 1"):
        solver.step(1)
    assert solver.iter == 0 and np.isfinite(solver.net.getParameters()[0]).all()


def test_fine_tuning_logs_skipped_layers(capsys):
    create_solver().net.save("w.caffemodel")
    assert create_solver(net=TIED_NET.replace('name: "b"', 'name: "c"')).copy_from(
        "w.caffemodel"
    ) == ["c"]
    log = capsys.readouterr().err
    assert "Ignoring source layer b" in log and "Layer c is not in w.caffemodel" in log


def test_unavailable_gpu_falls_back_to_cpu_with_warning(capsys):
    assert create_solver(SGD_SETTINGS + "solver_mode: GPU device_id: 99").step(1) > 0
    assert "the CPU runs it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('lr_policy: "steps"', "choose from fixed, step"),
        ('lr_policy: "step"', "stepSize"),
        (SGD_SETTINGS + 'type: "sgd"', "choose from SGD"),
        (SGD_SETTINGS + 'type: "AdaGrad"', "no momentum"),
        (SGD_SETTINGS + 'regularization_type: "L3"', "L1, L2"),
        (SGD_SETTINGS + "iter_size: 0", "at least 1"),
        (SGD_SETTINGS + "test_iter: 0", "positive test_iter"),
        (SGD_SETTINGS + "learning_rate: 1", "learning_rate"),
    ],
)
def test_invalid_setting_reports_its_line(settings, message):
    with pytest.raises(ValueError, match=rf"^solver\.prototxt, line 2: .*{message}"):
        create_solver("\n" + settings)


def test_net_without_loss_is_rejected():
    with pytest.raises(ValueError, match="has no loss"):
        create_solver(net=TIED_NET.replace("SoftmaxWithLoss", "Accuracy"))


def test_tied_layer_that_only_the_test_net_has_is_updated():
    extra = """layer { name: "c" type: "InnerProduct" bottom: "a" top: "c" param { name: "w" }
      include { phase: TEST } inner_product_param { num_output: 3 } } }"""
    solver = create_solver(
        SGD_SETTINGS + "test_iter: 1", TIED_NET.rstrip().removesuffix("}") + extra
    )
    solver.step(2)
    np.testing.assert_equal(solver.test_nets[0].params["c"][0], solver.net.params["b"][0])


def test_debug_info_logs_a_warning(load_text, capsys):
    relu = 'layer { name: "r" type: "ReLU" bottom: "x" top: "y" }'
    for build, warning_count in [
        (lambda: load_text(relu, {"x": (1, 2)}), 0),
        (lambda: load_text(f"debug_info: true {relu}", {"x": (1, 2)}), 1),
        (lambda: create_solver(f"{SGD_SETTINGS} debug_info: true"), 1),
    ]:
        build()
        assert capsys.readouterr().err.count("debug_info has no effect") == warning_count


def add_layer(net, text):
    return net.replace('  layer { name: "drop"', text + '  layer { name: "drop"')


def test_test_pass_leaves_the_train_nets_statistics_unchanged():
    batch_norm = format_layer(
        "BatchNorm", "batch_norm_param { use_global_stats: false }", "a", "a", "norm"
    )
    solver = create_solver(SGD_SETTINGS + "test_iter: 2", add_layer(TIED_NET, batch_norm))
    solver.step(2)
    expected = {name: [blob.copy() for blob in blobs] for name, blobs in solver.net.params.items()}
    solver.test()
    np.testing.assert_equal(solver.net.params, expected)


def test_net_equals_its_snapshot_after_solve():
    net = add_layer(TIED_NET, format_layer("BatchNorm", "", "a", "a", "norm"))
    solver = create_solver(SGD_SETTINGS + "max_iter: 2 display: 1", net)
    solver.solve()
    stored = files.read_weights("solver_iter_2.caffemodel")
    np.testing.assert_equal(solver.net.params["norm"], list(stored["norm"].values()))


def test_multipliers_are_applied_once():
    def compute_bias_update(multipliers):
        net = TIED_NET.replace(
            'top: "b" param { name: "w" }',
            f'top: "b" param {{ name: "w" }} param {{ {multipliers} }}',
        )
        solver = create_solver(SGD_SETTINGS + "weight_decay: 0.5 random_seed: 1", net)
        solver.net.params["b"][1][...] = 1
        solver.step(1)
        return solver.net.params["b"][1] - 1

    gradient_update = compute_bias_update("decay_mult: 0")
    decay_update = -0.1 * 0.5  # base_lr * weight_decay * bias
    np.testing.assert_allclose(
        compute_bias_update("lr_mult: 2 decay_mult: 3"),
        2 * (gradient_update + 3 * decay_update),
        atol=1e-6,
    )


def test_displayed_outputs_follow_the_image_size(capsys):
    for width in (1, 2):
        Image.new("L", (width, 1), 10 * width).save(f"{width}.png")
    Path("list.txt").write_text("1.png 0\n2.png 0\n")
    options = 'image_data_param { source: "list.txt" batch_size: 1 is_color: false }'
    net = format_layer("ImageData", options, "", "x")
    net += format_layer("Scale", "scale_param { num_axes: 0 } loss_weight: 1")
    Path("solver.prototxt").write_text(f'lr_policy: "fixed" display: 1 net_param {{ {net} }}')
    caffe.get_solver("solver.prototxt").step(4)
    assert re.findall(r"y = (\d+)", capsys.readouterr().err) == ["10", "20", "20"] * 2


def test_control_characters_reach_every_log_handler_escaped(caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nnmod.caffe"), "propagate", True)
    net = TIED_NET.replace("net_param {", r'net_param { name: "a\033[31m\n\t%s"')
    net = net.replace('top: "loss"', r'top: "lo\rss"')
    create_solver(SGD_SETTINGS + "max_iter: 1 display: 1", net).solve()
    for log in (capsys.readouterr().err, "\n".join(caplog.messages)):
        assert r"Solving a\x1b[31m\n\t%s" in log
        assert r"lo\rss = " in log
        assert log.replace("\n", "").isprintable()
