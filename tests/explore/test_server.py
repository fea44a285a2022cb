"""The explorer's server, without a browser."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from click.testing import CliRunner

import sepset as ss
from sepset.cli import main
from sepset.explore.server import MAX_REQUEST_BYTES
from sepset.explore.session import ExplorerSession
from tests.support.browser import serve_model

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def server():
    with serve_model(ss.examples.asia()) as explorer_server:
        yield explorer_server


def send_request(url, name="", body=None, **headers):
    url_parts = urlsplit(url)
    with closing(HTTPConnection(url_parts.hostname, url_parts.port)) as connection:
        connection.request("GET" if body is None else "POST", url_parts.path + name, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def test_server_rejects_wrong_secret_host_or_origin(server):
    host, port = server.server_address
    origin = f"http://{host}:{port}"
    assert host == "127.0.0.1"
    for name, body in [("", None), ("main.js", None), ("model", None), ("posteriors", "[]")]:
        assert send_request(server.url, name, body, Origin=origin)[0] == 200
        assert send_request(server.url, name, body, Host="localhost:9000")[0] == 200  # as through a tunnel
        forbidden_responses = [
            send_request(f"{origin}/", name, body),
            send_request(f"{origin}/{server.secret[:-1]}/", name, body),
            send_request(server.url, name, body, Host=f"127.0.0.1.example:{port}"),
            *(
                send_request(server.url, name, body, Origin=foreign_origin)
                for foreign_origin in ("null", "http://127.0.0.1:1", "")
            ),
        ]
        assert all(status == 403 and server.secret not in text for status, text, _ in forbidden_responses)


def test_security_policy_forbids_other_origins(server):
    headers = send_request(server.url)[2]
    sources = {
        source for directive in headers["Content-Security-Policy"].split(";") for source in directive.split()[1:]
    }
    assert sources == {"'none'", "'self'"}
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in headers


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("../server.py", None, 404),
        ("mpe", "[]", 404),
        ("posteriors", "[", 400),
        pytest.param("posteriors", "[" * 100_000, 400, id="deep"),
        *(("posteriors", body, 422) for body in ("{}", "[1]", "[[0, 2]]", "[[-1, 0]]", '[[0, "yes"]]', "[[true, 0]]")),
        *(("separation", body, 422) for body in ("null", "[0]", "[0, 8]", "[0, 1, 2, 2]")),
    ],
)
def test_server_rejects_invalid_requests(server, name, body, status):
    assert send_request(server.url, name, body)[0] == status


def test_server_rejects_oversized_query_without_reading_it(server):
    assert send_request(server.url, "posteriors", "", **{"Content-Length": str(MAX_REQUEST_BYTES + 1)})[0] == 400


def test_conflict_contains_only_responsible_observations(server):
    observations = [[0, 0], [1, 0], [2, 1], [5, 1], [7, 0]]  # tub=yes and either=no, among others
    assert json.loads(send_request(server.url, "posteriors", json.dumps(observations))[1]) == {"conflict": [1, 5]}


def test_session_reports_estimate_when_exact_is_too_costly():
    grid = ss.PairwiseMRF.grid(np.tile([0.0, 1, 2, 3], (16, 16, 1)), 1 - np.eye(4), weights=1e-3)
    response = ExplorerSession(grid, "grid", time_limit=0.2).query_posteriors([[0, 3]])
    assert (response["exact"], response["accuracy"][:14]) == (False, "An estimate by")
    assert response["summaries"][0]["probabilities"] == [0, 0, 0, 1]
    assert np.mean([summary["probabilities"][0] for summary in response["summaries"][1:]]) == pytest.approx(
        0.644, abs=0.05
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGINT to send")
def test_explore_command_prints_url_and_exits_on_sigint(server):
    command = [sys.executable, "-m", "sepset", "explore", "student"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert json.loads(send_request(url, "model")[1])["title"] == "student"
            assert server.secret not in url
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_explore_command_reports_port_in_use(server):
    result = CliRunner().invoke(main, ["explore", "student", "--port", str(server.server_address[1])])
    assert (result.exit_code, "Try another --port" in result.stderr) == (1, True)
