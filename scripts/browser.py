"""Start `smallobjdb serve` on the loopback interface, and drive headless Chromium."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

if TYPE_CHECKING:
    from selenium.webdriver import Chrome

TIMEOUT_SECONDS = 120  # seconds: a first search may have to compile

_FLAGS = (
    "--headless --disable-gpu --disable-quic --disable-dev-shm-usage --no-first-run --disable-sync"
    " --disable-background-networking --disable-component-update --hide-scrollbars --no-proxy-server"
)


@dataclass(frozen=True)
class ServerProcess:
    url: str
    pid: int
    messages: list[str] = field(default_factory=list)
    """The server's stderr lines after the one with its URL."""

    @property
    def base_url(self) -> str:
        return self.url.partition("?token=")[0]

    @property
    def authorization(self) -> str:
        """The value of the Authorization header."""
        return f"Bearer {unquote(self.url.partition('?token=')[2])}"


@contextmanager
def run_server(store: Path, *options: str) -> Iterator[ServerProcess]:
    command = [sys.executable, "-m", "smallobjdb_cli", "serve", str(store), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            greeting = process.stderr.readline()
            if not (address := re.search(r"http://\S+", greeting)):
                raise RuntimeError(f"The server did not start: {greeting}{process.stderr.read()}")
            server = ServerProcess(address[0], process.pid)
            threading.Thread(target=server.messages.extend, args=(process.stderr,), daemon=True).start()
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(TIMEOUT_SECONDS)


@contextmanager
def launch_chromium() -> Iterator[Chrome]:
    """Start Chromium with DNS disabled, so that a page that needs the internet fails."""
    from selenium import webdriver

    browser, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (browser and driver):
        raise RuntimeError("Put chromium and chromedriver on PATH; `make browser` installs them on Debian.")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium will not start as root without it
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def resize_viewport(browser: Chrome, width: int, height: int, scale: float = 1) -> None:
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def wait_until_loaded(browser: Chrome) -> None:
    """Wait until no request is pending and all images in the viewport have loaded."""
    from selenium.webdriver.support.wait import WebDriverWait

    script = """
        const within = ({ top, left, right }) => top < innerHeight && left < innerWidth && right > 0;
        const inSight = (image) => image.offsetParent && within(image.getBoundingClientRect());
        return document.querySelector("main > *") && !document.querySelector("[aria-busy]")
            && [...document.images].filter(inSight).every((image) => image.complete)"""
    WebDriverWait(browser, TIMEOUT_SECONDS, 0.05).until(lambda _: browser.execute_script(script))


def load_page(browser: Chrome, url: str) -> None:
    browser.get("about:blank")
    browser.get(url)
    wait_until_loaded(browser)
