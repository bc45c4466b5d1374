"""Real servers on loopback, for as long as a test needs them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.studies import wait_until

PASSWORD = "s3cr3t-word"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def missing(program):
    """CI installs everything, so there a missing program is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def end_tree(process):
    family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True


@contextmanager
def browser_page(server="file:", **settings):
    """A page in headless Chromium, and its faults: errors, alerts, and requests to elsewhere."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    faults = []

    def guard(route):
        if route.request.url.startswith(server):
            return route.continue_()
        faults.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=program, args=offline)
        page = browser.new_page(**{"viewport": {"width": 1600, "height": 1000}} | settings)
        page.set_default_timeout(90_000)
        page.route("**/*", guard)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page, faults


@contextmanager
def postgres():
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    programs = Path(next(filter(None, found), None) or missing("PostgreSQL")).parent
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It will not run as root.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-N", "-U", "sweeper", "-A", "scram-sha-256", "--pwfile", "password")
        run("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")
        try:
            yield f"postgresql://sweeper:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@contextmanager
def mlflow_server(folder, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "server.log").open("a") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield
    finally:
        end_tree(process)


@contextmanager
def ray_cluster(monkeypatch, home, cpus):
    """A node with each of these numbers of cores, the first of them the head."""
    # Ray's head asks the clouds' metadata addresses where it runs, unless this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(home))
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    settings = dict(num_gpus=0, node_ip_address="127.0.0.1", object_store_memory=10**8)
    try:
        nodes = [cluster.add_node(num_cpus=n, include_dashboard=False, **settings) for n in cpus]
        yield cluster, nodes
    finally:
        cluster.shutdown()


def program(name):
    return shutil.which(name) or missing(name)


@contextmanager
def ollama(folder):
    """Yields its address, and an environment in which its command talks to it."""
    address = f"127.0.0.1:{free_port()}"
    own = {"OLLAMA_HOST": address, "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_MODELS": str(folder / "ollama")}
    with (folder / "ollama.log").open("w") as log:
        process = subprocess.Popen(
            [program("ollama"), "serve"], env=environment, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: answers(f"http://{address}"), 60)
        yield f"http://{address}", environment
    finally:
        end_tree(process)
