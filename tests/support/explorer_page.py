"""The page object through which the browser tests drive the explorer."""

import base64

from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from scripts.browser import TIMEOUT_SECONDS, load_page, wait_until_loaded


class Explorer:
    def __init__(self, browser, url, archive):
        self.browser, self.url, self.archive = browser, url, archive

    def open_view(self, view):
        load_page(self.browser, f"{self.url}#/{view}")

    def find_all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def wait_until(self, condition):
        return WebDriverWait(self.browser, TIMEOUT_SECONDS, 0.05, [StaleElementReferenceException]).until(
            lambda _: condition()
        )

    def find_element(self, selector, text=""):
        return self.wait_until(
            lambda: next((element for element in self.find_all(selector) if text in element.text), None)
        )

    def click_control(self, text):
        self.find_element("button, a", text).click()

    def send_keys(self, *keys):
        wait_until_loaded(self.browser)
        ActionChains(self.browser).send_keys(*keys).perform()

    def select_option(self, name, text):
        Select(self.find_element(f"[name={name}]")).select_by_visible_text(text)

    def select_cards(self, *indices):
        wait_until_loaded(self.browser)
        for index in indices:
            self.find_all(".select input")[index].send_keys(Keys.SPACE)

    def undo(self):
        self.find_element("#toast .undo").click()
        self.find_element("#toast", "Undone")

    def drop_file(self, path, event="DragEvent('drop', {dataTransfer})"):
        script = f"""
            const dataTransfer = new DataTransfer(), clipboardData = dataTransfer;
            const bytes = Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt());
            dataTransfer.items.add(new File([bytes], arguments[1]));
            dispatchEvent(new {event});"""
        self.browser.execute_script(script, base64.b64encode(path.read_bytes()).decode(), path.name)

    def read_ids(self, name):
        wait_until_loaded(self.browser)
        return [int(element.get_attribute(f"data-{name}")) for element in self.find_all(f"[data-{name}]")]
