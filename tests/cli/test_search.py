import ast
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from nautilus import pipeline
from nautilus.cli import rehearsal
from nautilus.cli import search as searching
from nautilus.cli.spec import Spec
from nautilus.ir.link import link
from nautilus.tuning.pool import Inline
from tests.cli.specs import EXAMPLES, MODEL, NORMALISE, refusal
from tests.tuning.machines import Simulated, Unbuilt, without_last_block


def test_the_first_example_as_a_user_runs_it(tmp_path):
    command = [sys.executable, "-m", "nautilus", "search", EXAMPLES / "attention.py", "--target", "sm_80", "--json"]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=no_gpu, stdout=subprocess.PIPE, text=True, check=True)
    found = json.loads(done.stdout)
    assert (found["file"], found["measured_us"], found["fallbacks"]) == ("kernels/attention.py", None, [])
    assert "against eager in Triton's interpreter" in found["checked"]
    assert [kernel["proof"][:6] for kernel in found["kernels"]] == ["Proved"]
    check = (
        "import sys; sys.modules['nautilus'] = None; import attention; print(attention.__doc__, attention.attention)"
    )
    header = subprocess.check_output([sys.executable, "-c", check], cwd=tmp_path / "kernels", text=True)
    assert all(words in header for words in ("attention(q, k, v)", "Mathematics", "sm_80", "Nothing was timed"))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_example_is_a_spec_of_one_graph(path):
    if "def get_inputs" not in path.read_text():
        pytest.skip("a script, not a spec")
    spec = Spec.load(str(path))
    traced = spec.trace(spec.case("meta"))
    assert (len(traced.programs), traced.breaks) == (1, [])


def test_a_spec_saved_by_windows_in_an_awkward_folder(nautilus, spec):
    clean, awkward = spec(NORMALISE), spec("", "mes modèles: v2/spec.py")
    awkward.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n"))
    assert nautilus("search", clean).exit_code == 0
    assert nautilus("search", f"{awkward}:normalise", "--out", "où ça").exit_code == 0
    assert Path("où ça/normalise.py").read_bytes() == Path("kernels/normalise.py").read_bytes()


def test_the_model_form_with_its_backward_pass(nautilus, spec):
    result = nautilus("search", spec(MODEL, "my layer.py"), "--backward")
    assert "Wrote kernels/my_layer.py" in result.stdout
    assert "Checked" in result.stdout


def test_a_constant_made_on_the_inputs_device(nautilus, spec):
    text = "def f(x): return x * torch.tensor(0.5, device=x.device) + torch.rand(8, device=x.device)"
    assert "Checked" in nautilus("search", spec(text), "-i", "f32[8]").stdout
    assert "cpu" not in Path("kernels/f.py").read_text().partition("def launch_f")[2]


def test_a_backward_pass_that_needs_a_constant(nautilus, spec):
    text = "def f(x): return (x * torch.tensor([float(n) for n in range(40)], device=x.device)).sin()"
    assert "Checked" in nautilus("search", spec(text), "-i", "f32[3,40]", "--backward").stdout


def test_what_a_spec_prints_stays_out_of_the_json(nautilus, spec):
    result = nautilus("search", spec("print('hello')" + NORMALISE), "--json", "-i", "BF16[3, 16]", "-i", "bfloat16[16]")
    assert "bf16[3, 16]" in json.loads(result.stdout)["algebra"]


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (NORMALISE, ["--target", "sm_91"], "the known ones are sm_80"),
        (NORMALISE, ["-i", "f32[3"], "write it as"),
        (NORMALISE, ["-i", "f32[3]"], "cannot take 1 inputs"),
        (NORMALISE, ["--out", "spec.py"], "cannot write"),
        ("", [], "defines no function"),
        ("def f(x): return x + 1", [], "no get_inputs"),
        ("def f(x): return x + 1\ndef g(x): return x", ["-i", "f32[3]"], "say which function"),
        ("def f(x): return x + 1 if x.sum() > 0 else x", ["-i", "f32[3]"], "not one graph"),
        ("def f(x): return torch.linalg.qr(x).Q", ["-i", "f32[3,3]", "--strict"], "linalg_qr"),
        ("def f(x): return x.argmax()", ["-i", "f32[3]", "--backward"], "no result of f has a gradient"),
        ("def f(x): return x.view(4, 2) + 1", ["-i", "f32[S]", "--size", "S=8"], "cannot vary freely"),
        ("kept = []\ndef f(x):\n kept.append(x * 2)\n return x + 1", ["-i", "f32[3]"], "changes more than"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_file(nautilus, spec, text, words, cause):
    assert cause in refusal(nautilus("search", spec(text), *words))
    assert not Path("kernels").exists()


def test_a_missing_file_or_function(nautilus, spec):
    assert "no file 'absent.py'" in refusal(nautilus("search", "absent.py"))
    assert "no function 'other'; it has normalise" in refusal(nautilus("search", f"{spec(NORMALISE)}:other"))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("def f(x): return x\ndef get_inputs(): raise KeyError('size')", "KeyError"),
        ("def f(x): return x @ x\ndef get_inputs(): return [torch.ones(2, 3)]", "RuntimeError"),
        ("def f(x): return x @ x.half()\ndef get_inputs(): return [torch.ones(3, 3)]", "same dtype"),
        ("def f(x, i): return x[i]\ndef get_inputs(): return [torch.ones(3), torch.arange(5)]", "IndexError"),
    ],
)
def test_a_spec_that_raises_shows_its_own_traceback(nautilus, spec, text, shown):
    result = nautilus("search", spec(text))
    assert result.exit_code == 1
    assert shown in result.stderr
    assert result.stderr.count('File "') == result.stderr.count('spec.py", line') == 1


def test_only_our_own_file_is_overwritten(nautilus, spec):
    path, theirs = spec(NORMALISE, "normalise.py"), spec("# by hand", "kernels/normalise.py")
    assert "--force" in refusal(nautilus("search", path))
    assert "by hand" in theirs.read_text()
    assert "the spec itself" in refusal(nautilus("search", path, "--out", ".", "--force"))
    assert [nautilus("search", path, *words).exit_code for words in (["--force"], [])] == [0, 0]


def test_names_from_the_spec_stay_text(nautilus, spec):
    text = 'def größe(tl, range, note=\'"""\\nimport evil\'): return (tl * range).sum(-1)'
    assert nautilus("search", spec(text, 'a"""\nimport evil #.py'), "-i", "f32[3,8]", "-i", "f32[8]").exit_code == 0
    module = ast.parse(Path("kernels/größe.py").read_text())
    assert "import evil" in ast.get_docstring(module)
    assert "evil" not in [node.name for node in ast.walk(module) if isinstance(node, ast.alias)]


def test_a_schedule_that_is_wrong_at_small_sizes_is_not_written(nautilus, spec, monkeypatch):
    monkeypatch.setattr(rehearsal, "link", lambda *parts: without_last_block(link(*parts)))
    assert "the schedule is wrong" in refusal(nautilus("search", spec(NORMALISE)))
    assert not Path("kernels").exists()


def test_a_kernel_that_z3_refutes_is_not_written(nautilus, spec, monkeypatch):
    monkeypatch.setattr(pipeline, "link", lambda *parts: without_last_block(link(*parts)))
    assert "no block writes" in refusal(nautilus("search", spec(NORMALISE)))
    assert not Path("kernels").exists()


@pytest.fixture
def machine(monkeypatch):
    """Makes `search` take the simulated machine for a GPU."""
    machine, case = Simulated(seconds_a_trial=2), Spec.case
    monkeypatch.setattr(pipeline, "gpu_of", lambda _: machine.name)
    monkeypatch.setattr(searching, "Gpu", lambda _: machine)
    monkeypatch.setattr(Spec, "case", lambda self, _: case(self, "cpu"))
    monkeypatch.setattr(pipeline, "shared_pool", Inline)
    monkeypatch.setattr(pipeline, "Builder", partial(pipeline.Builder, job=Unbuilt))
    return machine


def test_a_timed_search_of_both_passes_keeps_to_its_budget(nautilus, spec, machine):
    result = nautilus("search", spec(NORMALISE), "--effort", "full", "--budget", "20", "--backward")
    assert machine.clock < 32
    assert "candidates, best" in result.stderr
    assert "µs on simulated" in Path("kernels/normalise.py").read_text()


def test_ctrl_c_keeps_the_best_so_far(nautilus, spec, machine):
    def speed(kernel):
        if machine.timed == 3 and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return 77.0

    machine.speed, sent = speed, []
    assert "Measured" in nautilus("search", spec(NORMALISE), "--effort", "full").stdout
    assert machine.clock < 11
