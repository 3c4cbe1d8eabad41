"""TLS, proxies and WebSockets, over real sockets."""

import base64
import select
import socket
import ssl
from urllib.parse import urlsplit

import pytest
import trustme
from helpers import chat, respond


@pytest.fixture
def secure(serve_http, tmp_path):
    """A provider behind TLS. Returns its URL and the environment variables that make it trusted."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "roots.pem")
    port = serve_http(lambda request: respond(request, {"choices": [{}]}), tls=context)
    return f"https://localhost:{port}", {"SSL_CERT_FILE": str(tmp_path / "roots.pem")}


def test_tls_uses_the_system_roots_and_an_untrusted_certificate_is_not_retried(start, secure):
    url, trust = secure
    assert chat(start("serve", "--upstream", url, env=trust))[0] == 200
    status, headers, body = chat(start("serve", "--upstream", url))
    assert (status, headers["x-tidegate-attempts"]) == (502, "1") and "certificate" in body


def test_https_proxy_is_used_unless_no_proxy_says_otherwise(start, serve_http, secure):
    url, trust = secure
    tunnels = []

    def tunnel(request):
        tunnels.append((request.path, request.headers["proxy-authorization"]))
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as far:
            request.send_response(200)
            request.end_headers()
            other = {request.connection: far, far: request.connection}
            while (ready := select.select(list(other), [], [], 5)[0]) and (data := ready[0].recv(65536)):
                other[ready[0]].sendall(data)

    env = trust | {"HTTPS_PROXY": f"http://me:pass@127.0.0.1:{serve_http(tunnel)}"}
    assert chat(start("serve", "--upstream", url, env=env))[0] == 200
    assert chat(start("serve", "--upstream", url, env=env | {"NO_PROXY": "localhost"}))[0] == 200
    assert tunnels == [(urlsplit(url).netloc, "Basic " + base64.b64encode(b"me:pass").decode())]
