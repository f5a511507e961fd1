"""Which folder a submitted job's relative paths mean. tests/test_offline.py submits a real one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.cli.jobs import JOB_VARIABLE, enter_submitters_folder
from calfnet.errors import CalfnetError


@pytest.fixture
def job(tmp_path, monkeypatch):
    (tmp_path / "head" / "barn").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "head")
    monkeypatch.setenv("CALFNET_SERVER", "token")
    monkeypatch.setenv(JOB_VARIABLE, json.dumps({"runtime_env": {}}))
    monkeypatch.setattr(sys, "argv", ["prune_sweep.py", f"--name={tmp_path.name}", "--data=barn"])


def test_a_job_runs_in_the_folder_of_the_command_that_waits_for_it(job, tmp_path):
    (tmp_path / "ray").write_text("print(flush=True); input()")
    command = [sys.executable, "ray", "job", "submit", "--", *sys.argv]
    with subprocess.Popen(command, cwd=tmp_path, stdin=-1, stdout=-1) as submitter:
        submitter.stdout.readline()
        enter_submitters_folder()
        submitter.communicate(b"\n")
    assert Path.cwd() == tmp_path


def test_with_no_such_command_a_relative_path_is_refused(job, monkeypatch):
    with pytest.raises(CalfnetError, match="cannot tell which folder it was submitted from"):
        enter_submitters_folder()
    monkeypatch.setenv(JOB_VARIABLE, json.dumps({"runtime_env": {"working_dir": "gcs://code"}}))
    enter_submitters_folder()


def test_a_dry_run_checks_the_data_and_gives_its_path_and_size(pen, pen_folder, monkeypatch):
    monkeypatch.chdir(pen_folder.parent)
    shown = CliRunner().invoke(main, ["sweep", "--data", "barn/", "--dry-run"])
    assert f"Data: {pen_folder}, with {len(pen.samples)} images" in shown.stderr
    missing = CliRunner().invoke(main, ["sweep", "--data", "nowhere/", "--dry-run"])
    assert (missing.exit_code, "does not exist" in missing.stderr) == (1, True)
