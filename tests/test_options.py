import pytest
import torch
from support import compile_and_run

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.options import parse_options


def wave(x):
    return torch.sin(x) * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuning": "off"}, "unknown option 'tuning'.*tune, freeze"),
        ({"tune": "fast"}, "'quick', 'off', 'full'"),
        ({"freeze": 1}, "False, True"),
        ({"cache_dir": ""}, "must be a path"),
        ({"pipeline": "fastest"}, "'zero'.*or a Relax pass"),
        ({"scheduler": "ansor"}, "'meta_schedule'"),
        ({"trials": -1}, "whole number"),
        ({"opt_level": "3"}, "0, 1, 2, 3"),
    ],
)
def test_a_bad_option_lists_the_valid_ones(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(wave, backend="tvm", options=options)(torch.ones(3))


@pytest.mark.parametrize(
    ("options", "effort"),
    [
        ({"scheduler": None, "trials": 20000, "opt_level": 3}, "quick"),
        ({"scheduler": "auto_scheduler", "trials": 100}, "full"),
        ({"scheduler": "meta_schedule", "trials": 0}, "off"),
        ({"scheduler": "meta_schedule", "tune": "quick"}, "quick"),
        ({"opt_level": 0}, "off"),
        ({"pipeline": "zero"}, "quick"),
        ({"pipeline": "static_shape_tuning"}, "full"),
    ],
)
def test_stock_options_choose_the_nearest_effort(options, effort):
    x = torch.randn(40)
    run = compile_and_run(wave, x, **options)
    torch.testing.assert_close(run.output, wave(x))
    assert run.compilations[0].options.tune == effort


@pytest.mark.parametrize("stock", [None, "zero", "default_build"])
def test_a_relax_pass_sees_the_program(stock):
    import tvm
    from tvm import relax

    seen = []

    @tvm.transform.module_pass(opt_level=0)
    def spy(module, _):
        seen.append(module.script())
        return relax.get_pipeline(stock)(module) if stock else module

    x = torch.randn(40)
    torch.testing.assert_close(compile_and_run(wave, x, pipeline=spy).output, wave(x))
    assert len(seen) == 1 and "tvm_cpu_loop" in seen[0]


def test_every_mode_of_torch_compile_works():
    x = torch.randn(40)
    for mode in torch._inductor.list_mode_options():
        torch._dynamo.reset()
        with observe() as seen:
            torch.testing.assert_close(torch.compile(wave, backend="tvm", mode=mode)(x), wave(x))
        assert (seen[0].options.tune == "full") == mode.startswith("max-autotune")
        assert seen[0].options.cuda_graphs != mode.endswith("no-cudagraphs")


def test_the_cache_folder_comes_from_the_option_then_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path / "named"))
    assert parse_options({"cache_dir": tmp_path / "given"}).cache_dir == tmp_path / "given"
    assert parse_options().cache_dir == tmp_path / "named"
    monkeypatch.delenv("TORCH_TVM_CACHE_DIR")
    assert parse_options().cache_dir == tmp_path / "torch-tvm-backend"
