"""Headless Chromium, through the few WebDriver calls that the report's tests need."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

_DRAWN = """const done = arguments[0], wait = () =>
    document.querySelector('#map td') ? done() : setTimeout(wait, 10);
    wait();"""


class Browser:
    def __init__(self, http, options):
        self._http, self._session = http, ""
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"performance": "ALL"}}
        self._session = "/" + self.call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def call(self, path, **body):
        """An open alert makes any call fail."""
        answer = self._http.post(f"/session{self._session}{path}", json=body)
        assert answer.is_success, answer.text
        return answer.json()["value"]

    def run(self, script, *arguments):
        return self.call("/execute/sync", script=script, args=arguments)

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0]).innerText", selector)

    def open(self, path):
        """Returns the address of everything that the page asked for."""
        self.call("/url", url=path.as_uri())
        self.call("/execute/async", script=_DRAWN, args=[])
        log = (
            json.loads(e["message"])["message"] for e in self.call("/se/log", type="performance")
        )
        sent = (e["params"] for e in log if e["method"] == "Network.requestWillBeSent")
        return [each["request"]["url"] for each in sent if each["documentURL"] == path.as_uri()]

    def close(self):
        self._http.delete(f"/session{self._session}")


@contextmanager
def chromium(profile):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver must be on PATH")
    flags = ["--headless", "--disable-background-networking", f"--user-data-dir={profile}"]
    flags += ["--disable-dev-shm-usage", "--window-size=1040,1000"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            started = (re.search(r"successfully on port (\d+)", line) for line in process.stdout)
            address = f"http://127.0.0.1:{next(filter(None, started))[1]}"
            with httpx.Client(base_url=address, trust_env=False, timeout=120) as http:
                browser = Browser(http, {"binary": binary, "args": flags})
                try:
                    yield browser
                finally:
                    browser.close()
        finally:
            process.terminate()
