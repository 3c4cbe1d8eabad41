"""TLS, proxies and WebSockets, over real sockets."""

import base64
import select
import socket
import ssl
import threading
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


def splice(near, far):
    other = {near: far, far: near}
    while (ready := select.select(list(other), [], [], 5)[0]) and (data := ready[0].recv(65536)):
        other[ready[0]].sendall(data)


def test_https_proxy_is_used_unless_no_proxy_says_otherwise(start, serve_http, secure):
    url, trust = secure
    tunnels = []

    def tunnel(request):
        tunnels.append((request.path, request.headers["proxy-authorization"]))
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as far:
            request.send_response(200)
            request.end_headers()
            splice(request.connection, far)

    env = trust | {"HTTPS_PROXY": f"http://me:pass@127.0.0.1:{serve_http(tunnel)}"}
    assert chat(start("serve", "--upstream", url, env=env))[0] == 200
    assert chat(start("serve", "--upstream", url, env=env | {"NO_PROXY": "localhost"}))[0] == 200
    assert tunnels == [(urlsplit(url).netloc, "Basic " + base64.b64encode(b"me:pass").decode())]


def test_a_socks_proxy_is_used_with_its_password(start, secure):
    url, trust = secure
    port, messages = urlsplit(url).port, []

    def tunnel(listener):
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            # These ask for a password, accept it, and report the connection as open.
            for reply in (b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6)):
                messages.append(near.recv(512))
                near.sendall(reply)
            splice(near, far)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, args=[listener], daemon=True).start()
        env = trust | {"ALL_PROXY": f"socks5://me:pass@127.0.0.1:{listener.getsockname()[1]}"}
        assert chat(start("serve", "--upstream", url, env=env))[0] == 200
    assert messages[1:] == [b"\1\2me\4pass", b"\5\1\0\3\x09localhost" + port.to_bytes(2, "big")]
