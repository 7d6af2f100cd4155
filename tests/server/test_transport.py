"""TLS, Unix sockets, root paths and CORS."""

import http.server
import json
import socket
import ssl
import stat
import threading
from contextlib import contextmanager

import httpx2
import openai
import pytest
import trustme

from browsers import chromium
from command_lines import options_of
from jaxinfer import StartupError
from jaxinfer_server import listener
from serving import SMALL, Server, wait_for

PAGE = "https://app.example"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
LONG = {"ignore_eos": True}


def issue(authority, folder):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    return f"--ssl-certfile={folder}/cert.pem", f"--ssl-keyfile={folder}/key.pem"


def trusting(authority, own=None):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    if own:
        own.issue_cert("client.example").configure_cert(context)
    return httpx2.Client(verify=context, trust_env=False)


@pytest.fixture(scope="module")
def secure(tiny_folder, tmp_path_factory):
    """Behind a path, with clients' certificates, a key and one allowed page."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    flags = [*issue(authority, folder), f"--ssl-ca-certs={folder}/ca.pem", "--ssl-cert-reqs=2"]
    flags += ["--enable-ssl-refresh", "--root-path=/a/b", "--api-key=sesame"]
    flags += ["--allowed-origins", PAGE, "--allowed-methods", '["GET", "POST"]']
    with Server(tiny_folder, *SMALL, *flags, "--served-model-name=m") as server:
        server.authority, server.folder = authority, folder
        server.https = trusting(authority, authority)
        yield server


@pytest.mark.parametrize("root", ["", "/a/b"])
def test_the_sdk_streams_over_tls_with_or_without_the_root_path(secure, root):
    assert secure.url.startswith("https://")
    client = openai.OpenAI(
        base_url=f"{secure.url}{root}/v1", api_key="sesame", http_client=secure.https
    )
    chunks = list(client.chat.completions.create(**CHAT, stream=True, extra_body=LONG))
    assert chunks[-1].choices[0].finish_reason == "length"
    assert "<html" in secure.https.get(secure.url + root).text
    key = {"x-api-key": "sesame"}
    assert secure.https.get(f"{secure.url}{root}/v2/models/m", headers=key).json()["name"] == "m"
    assert secure.https.post(f"{secure.url}{root}/v1/messages").json()["type"] == "error"
    assert secure.https.get(f"{secure.url}/a/bc/health", headers=key).status_code == 404


def test_a_client_needs_a_certificate_of_the_authority(secure):
    for client in (trusting(secure.authority), trusting(secure.authority, trustme.CA())):
        with pytest.raises(httpx2.TransportError):
            client.get(f"{secure.url}/health")


def preflight(client, url, origin=PAGE, method="POST"):
    asked = {"Origin": origin, "Access-Control-Request-Method": method}
    asked["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
    return client.options(f"{url}/v1/chat/completions", headers=asked)


def test_only_the_allowed_page_may_call_and_it_can_read_errors(secure):
    allowed = preflight(secure.https, secure.url)
    assert allowed.status_code == 200
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    wrong_key = secure.https.get(f"{secure.url}/v1/models", headers={"Origin": PAGE})
    assert (wrong_key.status_code, wrong_key.headers["Access-Control-Allow-Origin"]) == (401, PAGE)
    other = preflight(secure.https, secure.url, origin=f"{PAGE}.other.example")
    assert (other.status_code, "Access-Control-Allow-Origin" in other.headers) == (403, False)
    assert "--allowed-methods" in preflight(secure.https, secure.url, method="DELETE").text


def test_a_renewed_certificate_is_used_and_a_broken_one_is_not(secure):
    (secure.folder / "key.pem").write_text("half")
    wait_for(lambda: "The last certificate stays in use" in secure.log)
    assert trusting(secure.authority, secure.authority).get(f"{secure.url}/health").is_success
    issue(renewed := trustme.CA(), secure.folder)
    wait_for(lambda: "The TLS files were read again" in secure.log)
    assert trusting(renewed, secure.authority).get(f"{secure.url}/health").is_success
    with pytest.raises(httpx2.TransportError):
        trusting(renewed).get(f"{secure.url}/health")
    issue(secure.authority, secure.folder)
    wait_for(lambda: secure.log.count("The TLS files were read again") == 2)


def test_files_that_cannot_serve_are_refused_before_the_start(tmp_path):
    pair = " ".join(issue(trustme.CA(), tmp_path))
    trustme.CA().private_key_pem.write_to_path(tmp_path / "other.pem")
    for flags, cause in [
        (f"--ssl-keyfile {tmp_path}/other.pem", "matching pair"),
        ("--ssl-certfile absent.pem", "No such file"),
        ("--ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        (f"--ssl-cert-reqs 1 --ssl-ca-certs {tmp_path}/key.pem", "--ssl-ca-certs cannot be used"),
        ("--ssl-ciphers none", "--ssl-ciphers cannot be used"),
    ]:
        with pytest.raises(StartupError, match=cause):
            options_of(f"m {pair} {flags}")


def test_a_unix_socket_serves_and_cors_is_off_by_default(tiny_folder, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with Server(tiny_folder, *SMALL, "--uds", str(path), "--served-model-name=m") as server:
        client = httpx2.Client(transport=httpx2.HTTPTransport(uds=str(path)))
        reply = client.post("http://x/v1/chat/completions", json=CHAT, headers={"Origin": PAGE})
        assert (reply.status_code, "Access-Control-Allow-Origin" in reply.headers) == (200, False)
        assert "--allowed-origins" in preflight(client, "http://x").text
        with pytest.raises(StartupError, match="--uds"), listener.listening("", 0, str(path)):
            pass
        assert stat.S_ISSOCK(path.stat().st_mode)
        server.process.terminate()
        assert (server.process.wait(30), path.exists()) == (0, False)


def test_a_file_is_not_taken_for_a_stale_socket(tmp_path):
    (path := tmp_path / "s").write_text("mine")
    with pytest.raises(StartupError, match="--uds"), listener.listening("", 0, str(path)):
        pass
    assert path.read_text() == "mine"


@contextmanager
def another_origin():
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


STREAM = """async ([url, key, body]) => {
  const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json"};
  try {
    const response = await fetch(url, {method: "POST", headers, body});
    let text = "";
    for await (const part of response.body.pipeThrough(new TextDecoderStream())) text += part;
    return [response.status, response.headers.get("X-Request-Id"), text];
  } catch (error) {
    return [error.name];
  }
}"""


@pytest.mark.slow
def test_in_chromium_a_page_on_another_origin_streams_with_a_key(tiny_folder):
    flags = *SMALL, "--api-key=sesame", "--served-model-name=m", "--allowed-origins"
    with (
        another_origin() as allowed,
        another_origin() as stranger,
        Server(tiny_folder, *flags, json.dumps([allowed])) as server,
        chromium() as browser,
    ):

        def stream(origin, key):
            page = browser.new_page()
            page.goto(origin)
            body = json.dumps(CHAT | LONG | {"stream": True})
            return page.evaluate(STREAM, [f"{server.url}/v1/chat/completions", key, body])

        status, request_id, text = stream(allowed, "sesame")
        assert (status, text.endswith("data: [DONE]\n\n")) == (200, True)
        assert f"chatcmpl-{request_id}" in text
        assert stream(allowed, "wrong")[0] == 401
        assert stream(stranger, "sesame") == ["TypeError"]
