"""The README's examples run, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from torch_tvm_backend.tools.cli import main

ROOT = Path(__file__).parents[1]
TINY = f"{ROOT}/tests/tools/bench/bench_subjects.py:tiny"
QUICK = ["--rounds", "4", "--calls", "1"]


def examples(language):
    return "".join(
        re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    )


def test_the_python_examples(capsys):
    exec(compile(examples("python"), "README.md", "exec"), {"__name__": "__main__"})
    report = capsys.readouterr().out
    assert "layer4.1.conv2" in report and "Failures" not in report


@pytest.mark.parametrize("line", re.findall(r"^torch-tvm (.*?) *(?:#.*)?$", examples("sh"), re.MULTILINE))
def test_each_command_on_a_tiny_model(line, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    words = [TINY if word.startswith("torchvision:") else word for word in shlex.split(line)]
    shortcuts = {"bench": [*QUICK, "-c", "tvm"], "warmup": ["--budget", "3s"]}
    with pytest.raises(SystemExit) as stopped:
        main([*words, *shortcuts.get(words[0], [])])
    assert not stopped.value.code and capsys.readouterr().out


@pytest.mark.skipif(Path(sys.prefix).resolve() != ROOT.resolve() / ".venv", reason="it would install PyTorch in .venv")
def test_the_demo_prints_a_speed_up_and_an_error(tmp_path):
    assert "scripts/demo" in examples("sh")
    done = subprocess.run([ROOT / "scripts/demo", *QUICK], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^tvm:freeze=true .*\[[\d.]+, [\d.]+\].* \d\.\de-\d\d", done.stdout, re.MULTILINE), done.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    prose = {page: re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE) for page in pages}
    links = [
        (page.parent / file if file else page, anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose[page])
    ]
    broken = [(file, anchor) for file, anchor in links if not file.exists() or (anchor and anchor not in anchors(file))]
    assert links and not broken
