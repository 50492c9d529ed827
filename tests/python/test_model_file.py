"""`write_model` writes the file that the benchmark reads."""

import pytest
import torch
from gradsync import UsageError
from gradsync.benchmark import write_model
from torch import nn


def test_it_has_each_trained_parameter_once_and_in_order(tmp_path):
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(50, 8), nn.Conv2d(2, 4, 3), nn.Linear(8, 50))
        module.scale = nn.Parameter(torch.empty(()))
        module.phase = nn.Parameter(torch.empty(5, dtype=torch.complex64))
    module[2].weight = module[0].weight
    module[1].bias.requires_grad_(False)
    write_model(module, tmp_path / "model.txt")
    assert (tmp_path / "model.txt").read_text() == (
        "# gradsync-model 1\nscale []\nphase 5 2\n0.weight 50 8\n1.weight 4 2 3 3\n2.bias 50\n"
    )


def test_a_name_stays_one_word_on_one_line(tmp_path):
    module = nn.Module()
    for name in ("7", "tête", '# a "b"', "a\\", "a 1\nb"):
        module.register_parameter(name, nn.Parameter(torch.empty(3)))
    write_model(module, tmp_path / "model.txt")
    lines = (tmp_path / "model.txt").read_text(encoding="utf-8").splitlines()
    assert lines[1:] == ['"7" 3', "tête 3", r'"# a \"b\"" 3', r'"a\\" 3', r'"a 1\\nb" 3']


@pytest.mark.parametrize(
    ("module", "words"),
    [(nn.LazyLinear(3), "'weight' is lazy"), (nn.ReLU(), "no parameter"), ({}, "not dict")],
)
def test_a_refusal_leaves_the_file_as_it_was(tmp_path, module, words):
    path = tmp_path / "model.txt"
    path.write_text("earlier")
    with pytest.raises(UsageError, match=words):
        write_model(module, path)
    assert path.read_text() == "earlier"
