import pytest
from fastapi import Response
from fastapi.testclient import TestClient

from autodeploy.server.access import guarded

APP = "https://app.example.com"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


def client(key=None, origins=(), hosts=()):
    async def app(scope, receive, send):
        await Response()(scope, receive, send)

    return TestClient(guarded(app, key, origins, hosts), base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({}, None),
        *(({"Host": host}, None) for host in ["localhost:8000", "LOCALHOST.", "[::1]:8000", "0.0.0.0", "proxy.lan:80"]),
        *(
            ({"Host": host}, "host_not_allowed")
            for host in ["a.example", "localhost.a.example", "127.0.0.1.a", "[", ""]
        ),
        *(({"Origin": origin}, None) for origin in [APP, "http://127.0.0.1:8000"]),
        *(({"Origin": origin}, "origin_not_allowed") for origin in ["null", f"{APP}.a.example", "http://127.0.0.1:81"]),
    ],
)
def test_without_a_key_a_foreign_web_page_is_refused(headers, code):
    http = client(origins=[APP.upper() + "/"], hosts=["Proxy.lan"])
    response = http.post("/v1/completions", content="{}", headers={"Content-Type": "text/plain", **headers})
    assert response.status_code == (403 if code else 200)
    assert not code or response.json()["error"]["code"] == code


def test_off_loopback_any_host_passes_but_a_rebound_page_does_not():
    http = client(hosts=None)
    assert http.post("/", headers={"Host": "a.example"}).status_code == 200
    assert http.post("/", headers={"Host": "a.example", "Origin": "http://a.example"}).status_code == 403


def test_cors_is_off_unless_asked_for():
    response = client().options("/", headers={"Origin": APP, **PREFLIGHT})
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


def test_a_preflight_passes_the_key_check_and_nothing_else_does():
    http = client("key", [APP])
    preflight = http.options("/", headers={"Origin": APP, **PREFLIGHT})
    refused = http.post("/", headers={"Origin": APP, **PREFLIGHT})
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert preflight.headers["access-control-allow-origin"] == refused.headers["access-control-allow-origin"] == APP
    assert http.options("/", headers={"Origin": "https://a.example", **PREFLIGHT}).status_code == 400
    assert http.options("/").status_code == 401


def test_the_key_may_come_in_either_header_from_anywhere():
    http = client("key")
    foreign = {"Host": "a.example", "Origin": "https://a.example"}
    assert http.post("/", headers={"x-api-key": "key", **foreign}).status_code == 200
    assert http.post("/", headers={"Authorization": "bearer key", "x-api-key": "other"}).status_code == 200
    refusal = http.post("/v1/messages", headers={"x-api-key": "other"}).json()
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")
