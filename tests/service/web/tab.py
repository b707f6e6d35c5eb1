"""A browser tab on the web page, which finds things as a user does: by role and name."""

import re

from tests.support import models


class Tab:
    def __init__(self, page):
        self.page = page
        self._faults, self._requests = [], []
        page.set_default_timeout(60_000)
        page.on("request", lambda request: self._requests.append(request.url))
        page.on("pageerror", lambda error: self._faults.append(str(error)))
        page.on("console", self._logged)
        page.on("dialog", self._alerted)

    def begin(self, server):
        self.root = f"{str(server.client.base_url).rstrip('/')}/"
        self.expected_statuses = set()  # Chromium writes each failed request to the console
        self._faults, self._requests = [], []
        self.page.set_viewport_size({"width": 1000, "height": 600})

    def end(self):
        """The faults that it showed, and the URLs that it asked for."""
        self.open("nowhere")  # which stops the last view's requests
        self.role("heading", "No such page").wait_for()
        self.page.unroute_all()
        self.page.evaluate("sessionStorage.clear()")
        expected = [f"the server responded with a status of {status} " for status in self.expected_statuses]
        return [fault for fault in self._faults if not any(it in fault for it in expected)], self._requests

    def _logged(self, message):
        # The browser asks for the icon in its own time, outside of a test's routes, and even once that test has ended.
        # The page learns that a revision is not signed from a 404.
        is_expected = re.search(r"/icon\.svg$|/attestation\?revision=", message.location["url"])
        if message.type in ("error", "warning") and not is_expected:
            self._faults.append(message.text)

    def _alerted(self, dialog):
        self._faults.append(f"{dialog.type}: {dialog.message}")
        dialog.dismiss()

    def open(self, fragment=""):
        self.page.goto(f"{self.root}#/{fragment}")

    def open_empty_form(self):
        self.open("build")
        self.page.reload()

    def open_engine(self, record):
        self.open(f"engines/{record['key']}")

    def open_alias(self, name):
        self.open(f"aliases/{name}")
        self.role("heading", name).wait_for()

    def role(self, role, name=None):
        return self.page.get_by_role(role, name=name, exact=True)

    def section(self, name):
        return self.role("region", name)

    def rows(self, table):
        return self.role("table", table).locator("> tbody > tr")

    def field(self, label):
        """A label's text begins with its name, and may go on with a hint."""
        return self.page.get_by_label(re.compile(f"^{re.escape(label)}"))

    def press(self, button):
        self.role("button", button).click()

    def confirm(self, button):
        self.role("dialog").get_by_role("button", name=button, exact=True).click()

    def tab_to(self, control):
        """Presses the Tab key until the control has the focus."""
        control.wait_for()
        for _ in range(100):
            if control.evaluate("(it) => it === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError("the Tab key does not reach the control")

    def is_on_screen(self, control):
        box, screen = control.bounding_box(), self.page.viewport_size
        fits = [(box["x"], box["width"], screen["width"]), (box["y"], box["height"], screen["height"])]
        return all(start >= -1 and start + size <= limit + 1 for start, size, limit in fits)

    def choose_file(self, part, name, content):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": models.as_bytes(content)}
        self.page.locator(f"input[name={part}]").set_input_files(file)

    def download(self, button):
        """The file's name and bytes."""
        with self.page.expect_download() as started:
            self.press(button)
        return started.value.suggested_filename, started.value.path().read_bytes()

    def shown_key(self):
        self.page.wait_for_url(re.compile("#/engines/"))
        return self.page.url.rpartition("/")[2]
