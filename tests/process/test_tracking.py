"""wandb, through real offline runs that are read back."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cenra_dqn
import cenra_sac
from cenra_utils import dashboard

import psutil
import pytest
from helpers import ROOT, argv, complete, launch, metrics, result


def offline_runs(folder="run"):
    return sorted(Path(folder).glob("wandb/offline-run-*"))


def read_back(run):
    return json.loads(complete("-m", "wandb", "leet", "history", run, "--keys", "*").stdout)


@pytest.mark.slow
def test_tracked_metrics_equal_the_local_ones_and_an_extended_run_keeps_its_id():
    flags = {"env_id": "2dmaze", "track": True, "capture_video": True, "split": "test", "action_repeat": 2}
    for total in (240, 480):
        done = complete(cenra_dqn.__file__, *argv(cenra_dqn, **flags, total_timesteps=total))
        assert done.returncode == 0, done.stderr
    first, second = offline_runs()
    assert first.name.split("-")[-1] == second.name.split("-")[-1]
    histories = [read_back(first), read_back(second)]
    assert set(histories[0]["axes"].values()) == {"global_step"}
    rows = [{k: v for k, v in row.items() if k[0] != "_"} for history in histories for row in history["rows"]]
    assert [row for row in rows if "charts/SPS" in row] == metrics("run")
    assert rows[-1]["eval/episodic_return"] == result("run")["mean_return"]
    assert list(second.glob("files/media/images/**/arrows*.png")) and list(second.glob("files/media/videos/**/*.mp4"))


def test_the_dashboard_is_sent_to_the_server():
    views = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            data = {"viewer": {"id": "1", "entity": "lab", "username": "me", "email": "me@example.org"}}
            if "upsertView" in request["query"]:
                views.append(request["variables"])
                data = {"upsertView": {"view": {"id": "1", "name": request["variables"]["name"]}}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        done = complete("-m", "cenra_utils.dashboard", env=local | {"WANDB_MODE": "online", "HOME": str(Path.cwd())})
        server.shutdown()
    assert "/lab/cenra?nw=" in done.stdout, done.stderr
    spec = json.loads(views[0]["spec"])["section"]
    assert spec["runSets"][0]["grouping"] == [{"section": "run", "name": "group"}]
    names = [section["name"] for section in spec["panelBankConfig"]["sections"]]
    assert names == [*dashboard.SECTIONS, "Final policy", "Hidden Panels"]  # wandb adds the last


@pytest.mark.slow
def test_training_outlives_wandb():
    process = launch(cenra_sac.__file__, *argv(cenra_sac, track=True, total_timesteps=3_000))
    assert process.stdout.readline().startswith("Starting")
    services = [child for child in psutil.Process(process.pid).children(True) if "wandb" in child.name()]
    assert services
    for service in services:
        service.kill()
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    assert result("run")["steps_per_task"] == 3_000


def test_without_track_wandb_is_not_even_imported():
    Path("wandb.py").write_text("raise SystemExit('imported')")
    assert complete(cenra_sac.__file__, *argv(cenra_sac), env={"PYTHONPATH": f".:{ROOT}/tests"}).returncode == 0
