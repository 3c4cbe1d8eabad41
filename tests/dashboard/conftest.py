import shutil

import pytest
from conftest import create_key
from playwright.sync_api import expect, sync_playwright

from . import workload

# Without these flags, Chromium contacts Google's servers.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 15_000
DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 900}},
    "phone": {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True},
}
both_devices = pytest.mark.parametrize("device", DEVICES)


# Playwright runs an event loop in this thread. Module scope stops it before other tests start their own loops.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH; scripts/setup installs it"
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def device():
    """A test that must also pass by touch takes `both_devices`, which overrides this."""
    return "desktop"


@pytest.fixture
def context(browser, device):
    context = browser.new_context(**DEVICES[device])
    context.set_default_timeout(TIMEOUT_MS)
    yield context
    context.close()


@pytest.fixture
def press(device):
    return lambda locator: locator.tap() if device == "phone" else locator.click()


@pytest.fixture
def visit(context):
    """Opens a view. The test fails if the page throws, violates its security policy, or requests another origin."""
    faults = []

    def visit(gateway, view="", width=None):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{gateway.url}/") or faults.append(request.url))
        if width:
            page.set_viewport_size({"width": width, "height": 740})
        page.goto(f"{gateway.url}/#/{view}")
        return page

    yield visit
    assert not faults


@pytest.fixture
def serve(start, sim, tmp_path):
    """A gateway that shares its data directory with `orders`, and stops a loop at its third call."""

    def serve(*flags, config=""):
        flags = ("--upstream", sim.url, "--data-dir", str(tmp_path / "state"), *flags)
        return start("serve", *flags, config=f"[guards]\nloop_calls = 3\n{config}")

    return serve


@pytest.fixture
def orders(tmp_path):
    """Starts a run for each `id: input`, and leaves it waiting for approval."""
    return lambda inputs: workload.place_orders(tmp_path / "state", inputs)


@pytest.fixture
def keys(tmp_path):
    class Keys:
        flags = ("--keys", str(tmp_path / "keys"))

        def create(self, name, role, *flags):
            return create_key(tmp_path / "keys", name, "--role", role, *flags)

    return Keys()
