import io
import os
import random
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from torch_tvm_backend.tools.bench.ranking import find_regressions, mean_speedup, rank_contenders, ratio_of_medians
from torch_tvm_backend.tools.bench.reports import charts, tables
from torch_tvm_backend.tools.bench.reports.documents import to_html, to_markdown
from torch_tvm_backend.tools.bench.results import ContenderResult, Method, ModelResult, Results, read_results, to_json
from torch_tvm_backend.tools.models import InputError
from torch_tvm_backend.tools.text import print_table

ROOT = Path(__file__).parents[3]


def entry(name, ms, **fields):
    return ContenderResult(name, name.partition(":")[0], round_ms=[ms * (1 + i / 100) for i in range(7)], **fields)


def model(name, *entries, batch=1):
    result = ModelResult(f"{name} {batch}", name, [[batch, 8]], "float32", "float64", contenders=list(entries))
    rank_contenders(result)
    return result


def results(*models):
    return Results(Method(), {"device": "Test GPU", "cuda": "13.0"}, list(models))


def test_the_best_peer_is_the_fastest_correct_one():
    race = model("m", entry("eager", 4), entry("inductor", 1, status="wrong"), entry("other", 1), entry("tvm", 2))
    assert race.best_peer == "eager"
    assert [contender.speedup for contender in race.contenders] == [1, None, 4, 2]
    assert model("m", entry("eager", 4), entry("inductor", 3), entry("tvm", 2)).best_peer == "inductor"


def test_without_peers_the_first_contender_sets_the_pace():
    assert model("m", entry("tvm:tune=off", 4), entry("tvm", 2)).contender("tvm").speedup == 2


def test_the_mean_says_when_it_leaves_a_model_out():
    ours = [entry("tvm", 1), entry("tvm", 4), entry("tvm", 0.1, status="wrong")]
    run = results(*(model("m", entry("eager", 4), contender) for contender in ours))
    assert mean_speedup(run, "tvm") == (pytest.approx(2), 2)
    assert tables.summary_table(run).rows[-1] == ["Geometric mean", "1.00x", "2.00x on 2 of 3"]


@pytest.mark.parametrize("rounds", [4, 7, 20])
def test_the_interval_covers_the_true_ratio_95_times_in_100(rounds):
    draw = random.Random(0).lognormvariate
    trials = [
        ratio_of_medians([2 * draw(0, 0.2) for _ in range(rounds)], [draw(0, 0.2) for _ in range(rounds)])
        for _ in range(2000)
    ]
    assert 0.94 <= sum(ratio.low <= 2 <= ratio.high for ratio in trials) / len(trials) <= 0.98


def test_a_close_race_is_no_clear_difference():
    _, close, clear = tables.model_table(model("m", entry("eager", 1), entry("a", 0.99), entry("b", 0.5))).rows
    assert close[3].startswith("no clear difference") and clear[3].startswith("2.00x")


@pytest.mark.parametrize(
    ("now", "regressed"),
    [
        (entry("tvm", 1.04), False),
        (entry("tvm", 0.5), False),
        (entry("tvm", 1.2), True),
        (entry("tvm", 1, status="wrong"), True),
    ],
)
def test_regressions(now, regressed):
    assert bool(find_regressions(results(model("m", entry("tvm", 1))), results(model("m", now)))) == regressed


def test_an_unrelated_baseline_does_not_pass():
    with pytest.raises(InputError, match="shares no model"):
        find_regressions(results(model("a", entry("tvm", 1))), results(model("b", entry("tvm", 1))))


def test_json_round_trip(tmp_path):
    run = results(model("m", entry("eager", 2), entry("tvm", 1, kernel_us={"tvm_conv": 3.0})))
    (tmp_path / "run.json").write_text(to_json(run))
    assert read_results(tmp_path / "run.json") == run


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "no benchmark results"), ("[]", "no benchmark results"), ('{"format_version": 9}', "format version 9")],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_results(tmp_path / "run.json")


def test_share_of_time_in_our_kernels():
    run = results(model("m", entry("tvm", 1, kernel_us={"tvm_conv": 3.0, "cudnn_conv": 1.0})))
    assert tables.later_tables(run)[0].rows == [["m 1", "75%"]]
    run.environment = {"device": "Test CPU"}  # whose profile lacks our kernels
    assert tables.later_tables(run) == []


def test_names_stay_text_in_every_format():
    name = "<b>|[red]*x*\x1b\n&"
    run = results(*(model(name, entry(name, 1, kernel_us={name: 1.0}, notes=[name]), batch=batch) for batch in (1, 8)))
    page, markdown, terminal = to_html(run), to_markdown(run), io.StringIO()
    print_table(Console(file=terminal, width=200), tables.model_table(run.models[0]))

    assert "<b>" not in page and "&lt;b&gt;|[red]*x*  &amp;" in page
    assert page.count("<svg") == 4
    assert "<b>" not in markdown and r"| &lt;b&gt;\|\[red\]\*x\*  &amp; |" in markdown
    assert terminal.getvalue().count("<b>|[red]*x*  &") == 4
    assert "<b>|[red]" in "".join(ElementTree.fromstring(charts.speedup_chart(run)).itertext())


def test_a_run_in_which_everything_failed_still_has_reports():
    crashed = model("m", ContenderResult("tvm", "tvm", status="crashed"))
    run = results(crashed, ModelResult("n", "n", failure="needs timm"))
    assert all("crashed" in report and "needs timm" in report for report in (to_html(run), to_markdown(run)))


def test_the_docs_are_generated_from_results(tmp_path):
    (tmp_path / "run.json").write_text(to_json(results(model("m", entry("eager", 3), entry("tvm", 1)))))
    command = [sys.executable, ROOT / "benchmarks/render.py", tmp_path / "run.json", "--docs", tmp_path]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])})
    assert "3.00x" in (tmp_path / "results.md").read_text()
    assert "3.00x" in (tmp_path / "speedups.svg").read_text()


def test_a_baseline_with_an_unknown_status_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(to_json(results(model("m", entry("tvm", 1)))).replace('"ok"', '"OK"'))
    with pytest.raises(InputError, match="the status 'OK'"):
        read_results(tmp_path / "run.json")
