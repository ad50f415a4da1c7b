import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
import yaml
from pycocotools.coco import COCO

import findling
from support import samples
from support.command import FINDLING, findling_command
from support.processes import background, wait_for


def test_from_a_folder_to_labels_on_two_workers(pictures, tmp_path, tiny, expected):
    store, options = tmp_path / "store", samples.set_options(tiny)
    run = findling_command("discover", pictures, store, "--workers=2", *options)
    assert run.returncode == 0, run.stderr
    assert "70 files: 70 ok" in run.stdout
    assert "ranking: done" in run.stderr
    assert "\x1b" not in run.stderr
    assert samples.objects_by_key(store) == expected

    status = json.loads(findling_command("status", store, "--json").stdout)
    assert status["state"] == "complete"
    assert status["images"] == {"listed": 70, "ok": 70, "skipped": 0, "failed": 0}
    busy = [stage for stage in status["stages"] if stage["name"] != "classes"]  # it has no labels
    assert all(s["units_done"] == s["units_total"] > 0 < s["core_seconds"] for s in busy)

    labels = tmp_path / "labels.json"
    findling_command("export", store, labels, "--format=coco", "--min-score=0", check=True)
    assert len(COCO(labels).anns) == sum(map(len, expected.values()))
    scores = json.loads(findling_command("evaluate", store, "--truth", labels, "--json").stdout)
    assert (scores["corloc"], scores["ap50"]) == (100, 100)
    findling_command("report", store, tmp_path / "report", check=True)
    assert "0069.jpg" in (tmp_path / "report/index.html").read_text()
    assert "box  float32 (object: " in findling_command("inspect", store, "objects").stdout

    next(store.glob("objects/*/*/score/c/0")).unlink()
    run = findling_command("verify", store)
    assert (run.returncode, "score/c/0 is missing" in run.stdout) == (1, True)
    assert "remedy  Run `findling resume`" in findling_command("status", store).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent new/store", "does not exist"),
        ("empty new/store", "has no images"),
        ("PICTURES new/store --set neighbors.count=3", "Did you mean neighbours.count?"),
        ("PICTURES new/store --until rank", "Did you mean ranking?"),
        ("PICTURES file/store", "file/store"),
        ("PICTURES /proc/findling/store", "cannot be written"),
        ("PICTURES s3://key:hunter2@bucket/store", "password"),
        ("PICTURES new/store --set features.model=./empty", "model.safetensors from"),
        ("PICTURES new/store --set features.model=not/cached", "--set features.model=FOLDER"),
        ("PICTURES new/store --scheduler 127.0.0.1:1 --set run.connect_seconds=0.1", "No Dask"),
        ("PICTURES new/store --scheduler tls://127.0.0.1:1", "needs TLS certificates"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(words, message, pictures, tmp_path, tiny):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    words = [pictures if word == "PICTURES" else word for word in words.split()]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = findling_command(
        "discover", *samples.set_options(tiny), *words, cwd=tmp_path, env=offline
    )
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1), run.stderr
    assert message in run.stderr
    assert "hunter2" not in run.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "file"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGINT, signal.SIGKILL], ids=lambda fault: fault.name)
def test_a_stopped_run_leaves_no_process_and_resumes(fault, pictures, tmp_path, tiny, expected):
    store, log = tmp_path / "store", tmp_path / "log"
    command = [*FINDLING, "discover", pictures, store, "--workers=1", *samples.set_options(tiny)]
    with background(command, log) as run:
        wait_for(lambda: "features: done" in log.read_text(), "features", process=run, log=log)
        run.send_signal(signal.SIGSTOP)  # hold it still, however quick the rest is
        family = psutil.Process(run.pid).children(recursive=True)
        listening = [
            connection.laddr.ip
            for process in (psutil.Process(run.pid), *family)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        with pytest.raises(findling.FindlingError, match=f"process {run.pid} on"):
            findling.resume(store)
        run.send_signal(fault)
        run.send_signal(signal.SIGCONT)
        assert run.wait(60) == (1 if fault == signal.SIGINT else -fault)
    assert len(listening) >= 2
    assert set(listening) == {"127.0.0.1"}
    assert "Traceback" not in log.read_text()
    alive = psutil.wait_procs(family, 60)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert findling.status(store).state == "interrupted"
    findling.resume(store, workers=0)
    assert samples.objects_by_key(store) == expected


def test_a_script_needs_no_main_guard(pictures, tmp_path, tiny):
    (tmp_path / "cluster.py").write_text("raise SystemExit('a module of the user was imported')")
    call = f"findling.discover({str(pictures)!r}, 'store', settings={tiny}, until='features')"
    (tmp_path / "job.py").write_text(f"import findling\nprint('once')\nprint({call}.images.ok)")
    run = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("once\n70\n", "")


def test_a_terminal_gets_bars(store):
    ours, theirs = pty.openpty()
    command = [*FINDLING, "resume", store, "--workers=0", "--set=calibration.recurrence=0.6"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that it closed
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert run.returncode == 0
    assert "━" in shown.decode()
    assert "left" in shown.decode()


def test_help_loads_nothing_heavy():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    code += "import findling.pipeline.cli as cli; cli.main()"
    run = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert "duplicates" in run.stdout
    heavy = {"numpy", "zarr", "numba", "dask", "pydantic", "pandas", "PIL", "fsspec", "rich"}
    assert {"typer", *heavy} & set(run.stderr.split()) == {"typer"}


def test_a_dry_run_passes_settings_on_and_needs_nothing(tmp_path):
    (tmp_path / "s.toml").write_text("neighbours.count = 9")
    words = ["s3://b/in", "s3://b/out", "--image=f:1", "--config", tmp_path / "s.toml", "--seed=3"]
    run = findling_command("submit", *words, "--dry-run", env={"PATH": "", "HF_HUB_OFFLINE": "1"})
    _, job, _ = yaml.safe_load_all(run.stdout)
    arguments = job["spec"]["job"]["spec"]["containers"][0]["args"]
    assert arguments[-5:] == ["--set=neighbours.count=9", "--seed=3", "--", *words[:2]]


@pytest.mark.slow
def test_estimate_scales_a_sample(finished, pictures, tiny):
    run = findling_command("estimate", pictures, "--json", *samples.set_options(tiny), check=True)
    cost = json.loads(run.stdout)
    assert (cost["images"], cost["sampled"]) == (70, 64)
    size = sum(path.stat().st_size for path in samples.files_below(finished))
    assert cost["store_gb"] * 1e9 == pytest.approx(size, rel=0.3)
    assert 0.05 < cost["sample_peak_gb"] < cost["memory_per_worker_gb"]


def test_a_terminal_without_a_letter_gets_its_code(tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5]}
    lists = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "Zoë"}]}
    (file := tmp_path / "truth.json").write_text(json.dumps({"annotations": [box], **lists}))
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "Zo\\xeb" in findling_command("evaluate", file, "--truth", file, env=environment).stdout
