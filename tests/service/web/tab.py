"""A browser tab on the web page, which finds things as a user does: by role and name."""

import re

from tests.support import models


class Tab:
    def __init__(self, page):
        self.page = page
        self._has_form = False
        self._faults, self._requests = [], []
        page.set_default_timeout(60_000)
        page.on("request", lambda request: self._requests.append(request.url))
        page.on("pageerror", lambda error: self._faults.append(str(error)))
        page.on("console", self._logged)
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else self._alerted(dialog))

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
        if message.type in ("error", "warning") and not message.location["url"].endswith("/icon.svg"):
            self._faults.append(message.text)

    def _alerted(self, dialog):
        self._faults.append(f"{dialog.type}: {dialog.message}")
        dialog.dismiss()

    def open(self, fragment=""):
        self.page.goto(f"{self.root}#/{fragment}")

    def open_empty_form(self):
        self.open("build")
        if self._has_form:
            self.page.reload()
        self._has_form = True

    def open_engine(self, record):
        self.open(f"engines/{record['key']}")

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
