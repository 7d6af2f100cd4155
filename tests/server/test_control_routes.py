"""Pause, sleep and new weights over HTTP."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from jaxinfer import SamplingParams
from serving import SMALL, Server, parse_events, run_cli, wait_for
from updating import trained

KEY = {"Authorization": "Bearer secret"}
FLAGS = "--api-key", "secret", "--enable-control-routes", "--enable-sleep-mode"
SETTINGS = {"seed": 1, "temperature": 1, "max_tokens": 200, "ignore_eos": True}
BODY = {"prompt": "Hello", "return_weight_versions": True, "return_token_ids": True} | SETTINGS


@pytest.fixture(scope="module")
def root(tiny_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    shutil.copytree(tiny_folder, root / "old")
    trained(tiny_folder, root / "new")
    tiny.write_model(root / "other", num_hidden_layers=1)
    (root / "link").symlink_to(tiny_folder)
    return root


@pytest.fixture(scope="module")
def expected(root):
    params = SamplingParams(**SETTINGS)
    return {
        name: tiny.start(root / name).generate("Hello", params)[0].outputs[0].token_ids
        for name in ("old", "new")
    }


@pytest.fixture(scope="module")
def controlled(tiny_folder, root):
    with Server(tiny_folder, *SMALL, *FLAGS, "--allowed-weights-path", root) as server:
        yield server


def post(server, path, body=b""):
    status, answer = server.call(path, body, KEY)
    assert status == 200, answer
    return answer


def update(server, name):
    return post(server, "/update_weights", {"path": name, "weight_version": name})


def test_no_open_request_is_lost_and_each_has_one_version(controlled, expected):
    assert update(controlled, "old") == {"weight_version": "old"}
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(post, controlled, "/v1/completions", BODY) for _ in range(24)]
        turns = 0
        while turns < 2 or not calls[-1].done():
            turns += 1
            update(controlled, ("old", "new")[turns % 2])
            post(controlled, "/sleep?level=1&mode=keep")
            post(controlled, "/wake_up")
            post(controlled, "/reset_prefix_cache?reset_running_requests=true")
    versions = set()
    for (choice,) in (call.result()["choices"] for call in calls):
        (span,) = choice["weight_versions"]
        assert (choice["token_ids"], span["end"]) == (expected[span["version"]], 200)
        versions.add(span["version"])
    assert versions == {"old", "new"}


def test_requests_wait_through_a_pause_and_a_deep_sleep(controlled, expected):
    assert post(controlled, "/pause") == {"status": "paused"}
    waiting = controlled.send("/v1/completions", BODY | {"stream": True}, KEY)
    wait_for(lambda: controlled.metric("num_requests_waiting") == 1)
    post(controlled, "/sleep", {"level": 2})
    assert post(controlled, "/is_paused", None) == {"is_paused": True}
    assert post(controlled, "/resume") == {"status": "resumed"}
    assert post(controlled, "/wake_up?tags=weights")["status"] == "sleeping"
    assert post(controlled, "/wake_up?tags=weights&tags=kv_cache")["status"] == "awake"
    assert post(controlled, "/is_sleeping", None) == {"is_sleeping": False}
    assert (controlled.call("/health")[0], controlled.metric("num_requests_waiting")) == (200, 1)
    update(controlled, "new")
    assert post(controlled, "/weight_info", None) == {"weight_version": "new"}
    choices = [e["choices"][0] for e in parse_events(waiting.getresponse().read().decode())[:-1]]
    assert [token for choice in choices for token in choice["token_ids"]] == expected["new"]
    assert choices[-1]["weight_versions"] == [{"version": "new", "start": 0, "end": 200}]


def test_a_reply_that_a_pause_aborts_is_no_200(controlled):
    open_request = controlled.send("/v1/completions", BODY | {"n": 500}, KEY)
    wait_for(lambda: controlled.metric("num_requests_running"))
    post(controlled, "/pause?mode=abort")
    post(controlled, "/resume")
    assert open_request.getresponse().status == 503


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/update_weights", {"path": ".."}, 403, "outside"),
        ("/update_weights", {"path": "/"}, 403, "outside"),
        ("/update_weights", {"path": "link"}, 403, "outside"),
        ("/update_weights", {"path": "absent"}, 400, "no folder"),
        ("/update_weights", {"path": "a\0"}, 400, "path"),
        ("/update_weights", {"path": "a" * 4000}, 400, "too long"),
        ("/update_weights", {"path": "other"}, 400, "another architecture"),
        ("/update_weights", {"update_info": {}}, 400, "update_info"),
        ("/pause?mode=later", b"", 400, "mode"),
        ("/sleep?level=3", b"", 400, "level"),
        ("/wake_up?tags=all", b"", 400, "no tag"),
    ],
)
def test_refusals(controlled, path, body, status, words):
    assert controlled.call(path, body)[0] == 401
    found, answer = controlled.call(path, body, KEY)
    assert (found, words in answer["error"]["message"]) == (status, True), answer
    post(controlled, "/v1/completions", {"prompt": "a"})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--enable-control-routes"], "Give an --api-key"),
        (["--allowed-weights-path", "."], "needs --enable-control-routes"),
        ([*FLAGS, "--allowed-weights-path", "absent"], "is no folder"),
    ],
)
def test_flags_that_cannot_start(tiny_folder, flags, words):
    assert words in run_cli("serve", tiny_folder, *flags).stderr


def test_without_the_flag_there_are_no_such_routes(server):
    assert {server.call(path, b"")[0] for path in ("/pause", "/sleep", "/update_weights")} == {404}
