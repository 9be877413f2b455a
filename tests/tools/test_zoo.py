"""Two small pretrained models of the zoo, and the generated table of ops."""

import pytest
from support import slow

from benchmarks import op_table, zoo


@pytest.mark.parametrize("name", ["minilm", slow("distilgpt2")])
def test_a_pretrained_model_is_correct(name):
    pytest.importorskip("transformers")
    try:
        result = zoo.measure(name, "cpu", tune="off", rounds=1)
    except OSError as error:
        if "connect" not in str(error):
            raise
        pytest.skip("the model hub cannot be reached")
    assert result.is_correct and result.share_in_tvm > 0.25


def test_the_table_of_ops_is_current():
    assert op_table.PAGE.read_text() == op_table.page(), "run: python benchmarks/op_table.py"
