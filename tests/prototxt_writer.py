"""Helpers that write Caffe definitions for the tests of `nnmod.caffe`."""

from pathlib import Path

import numpy as np

from nnmod import caffe

SGD_SETTINGS = 'base_lr: 0.1 lr_policy: "fixed" momentum: 0.9 '
TIED_NET = """net_param {
  layer { name: "in" type: "MemoryData" top: "x" top: "t"
    memory_data_param { batch_size: 4 channels: 1 height: 1 width: 3 } }
  layer { name: "a" type: "InnerProduct" bottom: "x" top: "a" param { name: "w" }
    inner_product_param { num_output: 2 weight_filler { type: "xavier" } transpose: true } }
  layer { name: "drop" type: "Dropout" bottom: "a" top: "a" dropout_param { dropout_ratio: 0 } }
  layer { name: "b" type: "InnerProduct" bottom: "a" top: "b" param { name: "w" }
    inner_product_param { num_output: 3 } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "b" bottom: "t" top: "loss" }
}
"""


def format_layer(layer_type, options="", bottoms="x", tops="y", name=None):
    """One line of a prototxt. `bottoms` and `tops` are names separated by spaces."""
    fields = [f'bottom: "{bottom}"' for bottom in bottoms.split()]
    fields += [f'top: "{top}"' for top in tops.split()]
    return f'layer {{ name: "{name or tops}" type: "{layer_type}" {" ".join(fields)} {options} }}\n'


def format_inner_product(output_count, options="", **names):
    settings = f'num_output: {output_count} weight_filler {{ type: "xavier" }}'
    return format_layer("InnerProduct", f"inner_product_param {{ {settings} }} {options}", **names)


def format_convolution_param(options):
    return f'convolution_param {{ num_output: 2 weight_filler {{ type: "gaussian" }} {options} }}'


def draw_normal(*shape):
    """Standard normal float32 values, seeded by the shape."""
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def create_solver(settings=SGD_SETTINGS, net=TIED_NET, labels=(0, 1, 2, 0)):
    """Write solver.prototxt, load it, and fill the MemoryData layer of each net."""
    Path("solver.prototxt").write_text(f"{settings}\n{net}")
    solver = caffe.get_solver("solver.prototxt")
    for solver_net in (solver.net, *solver.test_nets):
        solver_net.set_input_arrays(np.cos(np.arange(12)).reshape(4, 1, 1, 3), labels)
    return solver
