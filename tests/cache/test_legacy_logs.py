import json

import pytest
from tuning_support import command

from torch_tvm_backend.cache import inventory
from torch_tvm_backend.cache.legacy import Skipped, Workload, recover


def ansor(shapes, splits=(), seconds=1e-5, error=0, name="0f" * 16):
    steps = [["CI", 1], *(["SP", 3, 0, extent, lengths, 1] for extent, lengths in splits), ["SP", 5, 0, 64, [2], 1]]
    task = [json.dumps([name, *shapes]), "cuda -keys=cuda,gpu", [-1, 16, 64, 49152, 0, 1024, 8, 32], "", 0, []]
    return {"i": [task, [[], steps]], "r": [[seconds], error, 1.0, 1700000000], "v": "v0.6"}


def autotvm(task, x, weight, *rest, entity=(), dtype="float32", seconds=1e-4):
    arguments = [["TENSOR", x, dtype], ["TENSOR", weight, dtype], *rest]
    config = {"index": 7, "code_hash": None, "entity": list(entity)}
    return {"input": ["cuda", task, arguments, {}], "config": config, "result": [[seconds], 0, 1.0, 1.6e9]}


GEOMETRY = [2, 2], [1, 1, 1, 1], [1, 1], "float32"
CONV = Workload((1, 8, 12, 12), (16, 8, 3, 3), stride=(2, 2), padding=(1, 1))
SHAPES = [1, 12, 12, 8], [3, 3, 8, 16], [1, 1, 1, 16], [1, 6, 6, 16]
SPLITS = [(1, [1, 1, 1, 1]), (6, [1, 3, 1, 1]), (6, [1, 2, 1, 3]), (16, [1, 4, 2, 1])]
SPLITS += [(3, [1, 1]), (3, [3, 1]), (8, [2, 2])]


def test_ansor_conv():
    workload = recover(ansor(SHAPES, SPLITS))
    assert workload.key == CONV.key
    assert (workload.tiles["column"], workload.tiles["channel"]) == ([2, 1, 4, 2, 1], [2, 2, 2])
    assert recover(ansor(SHAPES, SPLITS, 1e10, error=4)) == CONV


def test_ansor_winograd_weights_are_3x3_and_their_tiles_do_not_map():
    splits = [(6, [1, 1, 1, 1]), (6, [1, 1, 1, 1]), (9, [1, 3, 1, 1]), (16, [1, 4, 1, 1]), (8, [2, 1])]
    workload = recover(ansor([[1, 12, 12, 8], [6, 6, 8, 16], [1, 12, 12, 16]], splits))
    assert (workload.weight, workload.padding, workload.tiles) == ((16, 8, 3, 3), (1, 1), None)


def test_both_spellings_of_autotvm():
    later = autotvm("conv2d_nchw.cuda", CONV.x, CONV.weight, *GEOMETRY, entity=[["tile_f", "sp", [-1, 2, 4, 1]]])
    earlier = {"i": [*later["input"], [], {"t": "direct", "e": later["config"]["entity"]}], "r": later["result"]}
    for entry in (later, earlier):
        workload = recover(json.loads(json.dumps(entry)))
        assert (workload.key, workload.tiles) == (CONV.key, {"column": [2, 2, 4, 1]})


@pytest.mark.parametrize(
    ("entry", "x", "weight"),
    [
        (ansor([[4, 32], [10, 32], [1, 10], [4, 10]]), (4, 32), (10, 32)),
        (ansor([[1, 12, 12, 8], [3, 3, 8, 1], [1, 12, 12, 8]]), CONV.x, (8, 1, 3, 3)),
        (ansor([CONV.x, CONV.weight, [1, 16, 6, 6]]), CONV.x, CONV.weight),
        (autotvm("dense_small_batch.gpu", [4, 32], [10, 32], None, "float32"), (4, 32), (10, 32)),
        (autotvm("conv2d_nhwc.gpu", *SHAPES[:2], *GEOMETRY), CONV.x, CONV.weight),
        (autotvm("depthwise_conv2d_nchw.cuda", CONV.x, [8, 2, 3, 3], *GEOMETRY), CONV.x, (16, 1, 3, 3)),
    ],
)
def test_layouts(entry, x, weight):
    assert (recover(entry).x, recover(entry).weight) == (x, weight)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (ansor([[1, 12, 12, 8], [1, 1, 1, 8], [1, 6, 6, 8]]), "not those of a conv"),
        (ansor([1, 7, 7, 512, 512, 3, 3, [1, 1], [1, 1]], name="conv2d_layer"), "hand-registered.*conv2d_layer"),
        (ansor([1024, 1024, 1024, "float32"], name="matmul_add"), "hand-registered.*matmul_add"),
        (ansor([1, 12, 12, 8]), "where each shape ends"),
        (autotvm("conv2d_transpose_nchw.cuda", CONV.x, CONV.weight, *GEOMETRY), "not an ordinary"),
        (autotvm("conv2d_nchw.cuda", CONV.x, CONV.weight, *GEOMETRY, dtype="int8"), "int8"),
        (autotvm("conv2d_nchw.cuda", CONV.x, CONV.weight, 1, [0, 0, 1, 1], 1), "not symmetric"),
        (autotvm("dense", [2**20, 2**20], [1, 2**20]), "elements"),
        (autotvm("dense", [4, -1], [1, -1]), "positive"),
        ({"i": [["__import__('os').abort()"], [[], []]]}, "neither"),
        ({"i": 5}, "neither"),
    ],
)
def test_reasons_to_skip(entry, reason):
    with pytest.raises(Skipped, match=reason):
        recover(entry)


def test_import_keeps_the_fastest_tiles_of_each_workload(tmp_path, capsys):
    entries = [
        autotvm("dense", [4, 32], [16, 32], entity=[["tile_x", "sp", [-1, size]]], seconds=seconds)
        for size, seconds in ((2, 0.3), (4, 0.1), (8, 0.2))
    ]
    (tmp_path / "old.log").write_text("\n".join(map(json.dumps, [*entries, ansor([[1, 10], [1, 10]])])))
    status, out, _ = command(capsys, "cache", "import", tmp_path / "old.log", "--cache-dir", tmp_path)
    assert status == 0 and "skipped line 4 because" in out and "dense float32 4x32 * 16x32, with its tile sizes" in out
    assert [workload.tiles for workload in inventory.workloads(tmp_path)] == [{"column": [4, 4]}]


@pytest.mark.parametrize(
    ("target", "task", "rows", "columns"),
    [
        ("cuda", "dense_large_batch.gpu", "tile_x", "tile_y"),
        ("cuda", "dense_large_batch.cuda", "tile_x", "tile_y"),
        ("cuda -model=unknown", "topi_nn_dense", "tile_x", "tile_y"),
        ("llvm", "dense_pack.x86", "tile_y", "tile_x"),
        ("llvm", "topi_nn_dense", "tile_y", "tile_x"),
    ],
)
def test_autotvms_dense_templates_name_their_axes_differently(target, task, rows, columns):
    entry = autotvm(task, [64, 32], [512, 32], entity=[[rows, "sp", [-1, 8]], [columns, "sp", [-1, 128]]])
    entry["input"][0] = target
    assert recover(entry).tiles == {"x": [8, 8], "column": [4, 128]}
