import json
import logging

from autodeploy.cli.logs import logs

log = logging.getLogger("autodeploy")


def test_json_lines_have_a_level_and_the_records_fields(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "0")
    with logs("warning", "json"):
        log.info("hidden")
        log.warning("two\nlines", extra={"fields": {"status": 200}})
    [entry] = map(json.loads, capsys.readouterr().err.splitlines())
    assert entry.pop("time").endswith("+00:00")
    assert entry == {"level": "warning", "message": "two\nlines", "status": 200}
