"""Headless Chromium, and a page object that operates the explorer as a user would."""

import os
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from sepset.explore.server import ExplorerServer
from sepset.explore.session import ExplorerSession

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1440,1040",
]


def start_chromium():
    """Return a WebDriver. With both paths set, Selenium Manager never runs, so nothing is downloaded or reported."""
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser")
    driver_path = shutil.which("chromedriver")
    if not browser_path or not driver_path:
        pytest.skip("no chromium and chromedriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


@contextmanager
def serve_model(model, title="model", time_limit=60):
    with ExplorerServer(ExplorerSession(model, title, time_limit)) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class ExplorerPage:
    """The explorer in a browser. Each action waits until the page has received its responses."""

    def __init__(self, driver, url, model):
        self.driver = driver
        self.model = model
        driver.get(url)
        self.wait_until_idle()

    def wait_until(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, 120, 0.01).until(lambda _: condition())

    def wait_until_idle(self):
        self.wait_until(lambda: self.find_elements('body[aria-busy="false"]'))

    def measure_element(self, element):
        """Return the x and y of the center of `element` and its width, in screen pixels."""
        box = self.driver.execute_script("return arguments[0].getBoundingClientRect()", element)
        return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, box["width"]])

    def find_elements(self, selector):
        return self.driver.find_elements("css selector", selector)

    def find_element(self, selector):
        return self.driver.find_element("css selector", selector)

    def get_texts(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(element => element.textContent)", selector
        )

    def get_node_selector(self, name):
        return f'.node[data-node="{self.model.domain.get_index(name)}"]'

    def create_action_chain(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.driver, duration=0)

    def click_element(self, selector):
        self.create_action_chain().click(self.find_element(selector)).perform()
        self.wait_until_idle()

    def observe_state(self, name, label):
        self.click_element(f'{self.get_node_selector(name)} [data-state="{self.model.states[name].index(label)}"]')

    def select_variables(self, *names):
        for name in names:
            self.click_element(f"{self.get_node_selector(name)} .name")

    def send_keys(self, selector, *keys):
        self.find_element(selector).send_keys(*keys)
        self.wait_until_idle()

    def get_percentages(self, name):
        return self.get_texts(f"{self.get_node_selector(name)} .figure")
