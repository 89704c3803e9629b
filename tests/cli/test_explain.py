import json
from html.parser import HTMLParser
from pathlib import Path

import torch

from nautilus import pipeline
from tests.cli.specs import NORMALISE, refusal
from tests.tuning.machines import SETTING, Searched, Simulated, row_sums

MIXED = """
def mixed(q, k):
    weights = (q @ k.T).softmax(-1) @ k
    return torch.linalg.qr(weights).Q  # <script>alert(1)</script>
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def test_it_shows_each_step_and_each_fallback_with_its_line(nautilus, spec):
    inputs = ["-i", "bf16[4096,16]", "-i", "bf16[4096,16]"]
    text = nautilus(
        "explain", spec(MIXED.replace("qr(weights)", "qr(weights.float())")), *inputs, "--html", "page.html"
    )
    for words in (
        "Algebra",
        "pull_normaliser: ",
        "repair:",
        "Kernels",
        "Proved by z3: every access",
        "Pruned",
        "linalg_qr",
        "spec.py:5",
    ):
        assert words in text.stdout
    page = Page("page.html")
    assert page.tags.count("svg") == 3
    assert "<script>alert(1)</script>" in page.text
    assert "script" not in page.tags
    assert not {"src", "href"} & page.attributes


def test_json_and_a_page_that_is_not_ours(nautilus, spec):
    report = json.loads(nautilus("explain", spec(NORMALISE), "--json", "--target", "SM80").stdout)
    assert (report["target"], len(report["kernels"])) == ("sm_80", 1)
    assert "--force" in refusal(nautilus("explain", "spec.py", "--html", "spec.py"))


def test_the_page_has_the_history_of_a_tuned_function(nautilus, spec, monkeypatch):
    searched = Searched(row_sums, torch.randn(6, 200))
    searched.tune(Simulated(seconds_a_trial=1))
    monkeypatch.setattr(pipeline, "gpu_of", lambda _: Simulated.name)
    monkeypatch.setattr(pipeline, "setting_for", lambda *_: SETTING)
    path = spec("def row_sums(x): return (x * x).sum(-1)")
    assert "measured" in nautilus("explain", path, "-i", "f32[6,200]", "--html", "page.html").stdout
    assert Page("page.html").tags.count("circle") == 1 + len(searched.record().trials)
