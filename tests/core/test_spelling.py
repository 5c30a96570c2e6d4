import inspect
from pathlib import Path

import jedi
import pytest

import nnmod as nn


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Conv2d", "SpatialConvolution"),
        ("CrossEntropyLoss", "CrossEntropyCriterion"),
        ("Softmax", "SoftMax"),
        ("Embedding", "LookupTable"),
    ],
)
def test_a_pytorch_class_name_gets_the_equivalent(name, expected):
    with pytest.raises(AttributeError, match=rf"use nn\.{expected}$"):
        getattr(nn, name)


def test_eval_names_evaluate():
    with pytest.raises(AttributeError, match=r"use evaluate\(\)"):
        nn.Tanh().eval()


def test_editors_show_constructor_signatures_and_complete_a_childs_methods():
    project = jedi.Project(Path(nn.__file__).parents[1])
    script = jedi.Script("import nnmod as nn\nnn.SpatialConvolution(", project=project)
    assert "nInputPlane" in script.get_signatures()[0].to_string()
    assert "kwargs" not in str(inspect.signature(nn.Sequential))
    script = jedi.Script("import nnmod as nn\nnn.Sequential()[0].", project=project)
    assert "forward" in {completion.name for completion in script.complete()}
