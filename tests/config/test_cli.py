"""`talweg explain`, `convert` and `schema`."""

import json
import subprocess
import sys

import pytest

from support.processes import lean_environment
from talweg.cli import main
from talweg.config import json_schema, load

GARDEN = """
optimizer: {type: adamw}
learning_rate: {type: stepwise, stepwise: {boundaries: [50], values: [0.5, 0.25]}}
"""
PIPELINE = "optimizer { rms_prop_optimizer { learning_rate { constant_learning_rate {} } } }"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "garden.yaml").write_text(GARDEN)
    (tmp_path / "pipeline.config").write_text(PIPELINE)
    (tmp_path / "under.toml").write_text("[ema]\n")
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_explain(command, tmp_path):
    line = "explain garden.yaml --defaults under.toml --set optimizer.adamw.beta_1=0.5"
    facts = json.loads(command(f"{line} --json --plot rate.png")[1])
    assert facts["optimizer"] == ["ExponentialMovingAverage", "AdamWeightDecay"]
    assert facts["learning_rates"][-2:] == [[50, 0.5], [51, 0.25]]
    assert "optimizer.adamw.beta_2" in facts["defaults"]
    assert "optimizer.adamw.beta_1" not in facts["defaults"]
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")
    status, text, _ = command(line)
    assert status == 0
    assert "beta_1 = 0.5  (override" in text
    assert "clipped to global norm 1.0" in text
    text = command("explain pipeline.config")[1]
    assert "EMA is on by default" in text
    assert "`decay` is taken as rho" in text
    assert "epsilon = 1.0  (default)" in text


def test_convert_and_schema(command):
    for name in ("garden.yaml", "pipeline.config"):
        assert load(command(f"convert {name}")[1]) == load(name)
    assert json.loads(command("schema")[1]) == json_schema()


@pytest.mark.parametrize(
    "line",
    [
        "explain absent.yaml",
        "explain garden.yaml --set ema",
        "explain garden.yaml --plot absent/rate.png",
        "explain garden.yaml --plot rate.unknown",
        "convert under.toml",
    ],
)
def test_a_mistake_is_one_message_and_status_2(command, line):
    status, output, errors = command(line)
    assert (status, output, errors.count("talweg: ")) == (2, "", 1)


@pytest.mark.once
@pytest.mark.usefixtures("command")
@pytest.mark.full
def test_it_needs_no_setting_and_its_help_imports_no_keras():
    environment = lean_environment(absent=set())
    for name in ("KERAS_BACKEND", "XLA_FLAGS"):
        environment.pop(name, None)

    def run(*arguments):
        line = [sys.executable, "-X", "importtime", "-m", "talweg", *arguments]
        return subprocess.run(line, env=environment, capture_output=True, text=True, check=True)

    assert "type: rmsprop" in run("convert", "pipeline.config").stdout
    assert "keras" not in run("--help").stderr
