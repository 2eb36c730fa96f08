"""A real Chromium, driven by what a person sees: labels, roles and text."""

import contextlib
import re
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from tests.support.waiting import eventually

AXE = Path(__file__).parent.parent / "clients/node_modules/axe-core/axe.min.js"
PATIENCE_MS = 60_000

_FLAGS = "--disable-gpu", "--disable-quic", "--disable-background-networking"
_FAILED_REQUEST = re.compile(r"Failed to load resource: .*?(status of (\d+)|net::ERR_)")
_BUSY = 503, 504  # An election on a slow machine fails a poll or two, and the page asks again.
_TYPED = "textarea, input:not([type]), input[type=text], input[type=password]"
_LABELS = "(all) => all.map((each) => each.labels[0]?.textContent ?? each.ariaLabel)"
_REFUSED = """(form) => !form.isConnected ||
    form.querySelector("[aria-invalid]")?.labels[0].textContent ||
    form.querySelector("[role=alert]")?.textContent"""
_RUN_AXE = """async (more) => (await axe.run({resultTypes: ["violations"], ...more})).violations
    .filter((each) => ["serious", "critical"].includes(each.impact))
    .map((each) => `${each.id}: ${each.nodes[0].html} ${each.nodes[0].failureSummary}`)"""


def expect(subject):
    from playwright.async_api import expect  # Only the tests marked `system` have Playwright.

    expect.set_options(timeout=PATIENCE_MS)
    return expect(subject)


@contextlib.asynccontextmanager
async def chromium() -> AsyncIterator:
    from playwright.async_api import async_playwright

    # The shell is the same engine without the browser's own interface, and needs less CPU.
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "These tests need Chromium on the PATH."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield browser
        await browser.close()


class Part:
    """A page, or a region of a page."""

    def __init__(self, root) -> None:
        self.root = root

    def role(self, role: str, name: str | None = None):
        return self.root.get_by_role(role, name=name, exact=True)

    def within(self, role: str, name: str | None = None) -> "Part":
        return Part(self.role(role, name))

    @property
    def dialog(self) -> "Part":
        return self.within("dialog")

    def row(self, text: str) -> "Part":
        return Part(self.role("row").filter(has_text=text))

    def field(self, label: str):
        return self.root.get_by_label(label, exact=True)

    async def fill(self, values: dict[str, str]) -> None:
        for label, value in values.items():
            await self.field(label).fill(value)

    async def choose(self, label: str, option: str) -> None:
        await self.field(label).select_option(label=option)

    async def press(self, name: str, values: dict[str, str] | None = None) -> None:
        """Fill in these fields, and press a button."""
        await self.fill(values or {})
        await self.role("button", name).click()

    async def submit(self, name: str, values: dict[str, str] | None = None) -> None:
        """Fill in the dialog's fields, press its button, and wait until the dialog has closed."""
        await self.dialog.press(name, values)
        await expect(self.role("dialog")).to_have_count(0)

    async def unfold(self, summary: str) -> None:
        await self.root.get_by_text(summary, exact=True).click()

    async def follow(self, *links: str) -> None:
        for name in links:
            await self.role("link", name).first.click()

    async def shows(self, *texts: str) -> None:
        for text in texts:
            await expect(self.root.get_by_text(text).filter(visible=True).first).to_be_visible()

    async def counts(self, figures: dict[str, object]) -> None:
        """Wait until each labelled figure has this value."""
        for label, value in figures.items():
            figure = self.role("group", label).get_by_text(str(value), exact=True)
            await expect(figure).to_be_visible()

    async def refuses(self, label: str, text: str) -> None:
        """Wait until this error is shown beside this field."""
        await expect(self.field(label)).to_have_attribute("aria-invalid", "true")
        await expect(self.field(label)).to_have_accessible_description(re.compile(text))

    async def try_everywhere(
        self, text: str, button: str, instead: dict[str, str], *, unfolds: bool
    ) -> set[str]:
        """Put the text in every field of the form, and press until the form has gone.

        Each refusal must show beside a field. That field then gets its value from `instead`, or its
        original value. Returns the labels of the fields that kept the text.
        """
        form = self.root.locator("form").first
        await expect(form).to_be_visible()
        for summary in await form.locator("summary").all() if unfolds else ():
            await summary.click()
        labels = await form.locator(_TYPED).filter(visible=True).evaluate_all(_LABELS)
        waiting = {label: await self.field(label).input_value() for label in labels}
        await self.fill(dict.fromkeys(labels, text))
        element = await form.element_handle()

        async def outcome() -> str | bool:
            found = await element.evaluate(_REFUSED)
            assert found is True or found in waiting, found
            return found

        while True:
            await self.press(button)
            if (label := await eventually(outcome, PATIENCE_MS / 1000)) is True:
                return set(waiting)
            await expect(form.locator("img, b")).to_have_count(0)
            await self.fill({label: instead.get(label, waiting.pop(label))})


class Tab(Part):
    def __init__(self, page, address: str) -> None:
        super().__init__(page)
        self.page = page
        self.address = address
        # Chromium logs every failed request as an error, so a test names those that it causes:
        # by status, or by 0 for no answer.
        self.expected_failures: set[int] = set()
        self._faults: list[str] = []
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", self._note_message)
        page.on("pageerror", lambda error: self._faults.append(f"{error} {error.stack}"))
        page.on("request", self._note_request)

    def _note_message(self, message) -> None:
        if message.type == "error":
            self._faults.append(message.text)

    def _note_request(self, request) -> None:
        if not request.url.removeprefix("blob:").startswith(f"{self.address}/"):
            self._faults.append(f"It asked for {request.url}.")

    @property
    def faults(self) -> list[str]:
        def is_expected(text: str) -> bool:
            found = _FAILED_REQUEST.match(text)
            return bool(found) and int(found[2] or 0) in {*self.expected_failures, *_BUSY}

        return [text for text in self._faults if not is_expected(text)]

    async def visit(self, place: str) -> None:
        await self.page.goto(f"{self.page.url.partition('#')[0]}#/{place}")

    async def check_access(self, *only_rules: str) -> None:
        """Run axe-core on what is shown now."""
        if not await self.page.evaluate("'axe' in window"):
            await self.page.evaluate(AXE.read_text())
        options = {"runOnly": list(only_rules)} if only_rules else {}
        assert await self.page.evaluate(_RUN_AXE, options) == [], self.page.url
