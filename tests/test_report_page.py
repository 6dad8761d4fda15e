"""The HTML report, rendered in Chromium."""

import os
import random
import shlex
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from support import OUTER_ENVIRONMENT, RIGHT, VALIDATE, WRONG, print_quota, run_on_first_attempt

INJECTION_TEXT = (
    "</script></style></pre></title><!--<script>document.title='owned'</script>"
    "<img src=x onerror=alert(1)>\"'><svg onload=alert(1)>{{ 7 * 7 }}&amp;"
)
MODULE_SOURCE = "".join(f"def step_{number}():\n    return {number}\n" for number in range(30))
# Returns [name, old lines, new lines] for each file in the rendered diff.
READ_DIFF_SCRIPT = """
return [...document.querySelectorAll(".file")].map((file) => {
  file.querySelectorAll(".more").forEach((button) => button.click());
  const text = (cells) => [...file.querySelectorAll(cells)].map((cell) => cell.textContent);
  return [text("summary .key")[0], text(".code:not(ins)"), text(".code:not(del)")];
});
"""


@pytest.fixture(scope="module")
def chromium():
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        fail_or_skip = pytest.fail if os.environ.get("SPECULATE_TEST_ALL") else pytest.skip
        fail_or_skip("chromium or chromedriver is missing")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--disable-component-update"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # it refuses to start as root without this
    for flag in flags:
        options.add_argument(flag)
    service = webdriver.ChromeService(programs[1], env=OUTER_ENVIRONMENT)
    with webdriver.Chrome(options, service) as driver:
        yield driver


class ReportPage:
    """The latest race's report, open in the browser."""

    def __init__(self, driver, project, width=1200, theme="light"):
        self.driver = driver
        self.path = project.path.parent / "report.html"
        project.run_cli("report", "-o", self.path)
        device_metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", device_metrics)
        scheme = {"name": "prefers-color-scheme", "value": theme}
        driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        driver.get_log("browser")
        driver.get(self.path.as_uri())

    def find_element(self, selector):
        return self.driver.find_element("css selector", selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.driver.execute_script(script, selector)

    def evaluate_expression(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def press_keys(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def select_diff_sides(self, old, new):
        Select(self.find_element("#old")).select_by_visible_text(old)
        Select(self.find_element("#new")).select_by_visible_text(new)

    @property
    def focused_element(self):
        return self.driver.switch_to.active_element

    @property
    def console_messages(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]


def build_write_command(files):
    return "; ".join(
        f"printf %s {shlex.quote(text)} >{shlex.quote(name)}" for name, text in files.items()
    )


def edit_randomly(lines, generator):
    """Replace about 10% of `lines`, using few distinct values so that the diff is ambiguous."""
    result = []
    for line in lines:
        if generator.random() < 0.1:
            result += [f"x = {generator.randrange(6)}\n" for _ in range(generator.randrange(4))]
        else:
            result.append(line)
    return "".join(result)


@pytest.mark.full
def test_diff_between_any_two_commits_matches_git(project, chromium):
    generator = random.Random(1)
    lines = [f"x = {generator.randrange(9)}\n" for _ in range(120)]
    project.commit({"old.py": "".join(lines)})
    candidates = {
        key: build_write_command(
            {
                "old.py": edit_randomly(lines, generator),
                "new.py": edit_randomly(lines[:40], generator),
            }
        )
        for key in "abc"
    }
    result = project.run_race(**candidates, status=1)
    commits = {"(baseline)": result.baseline} | {key: result[key].commit for key in "abc"}
    page = ReportPage(chromium, project)

    def read_lines(side, name):
        return project.git("show", f"{commits[side]}:{name}", status=None).splitlines()

    for old, new in [("(baseline)", "a"), ("b", "(baseline)"), ("a", "b"), ("c", "a")]:
        page.select_diff_sides(old, new)
        expected = [
            [name, read_lines(old, name), read_lines(new, name)] for name in ("new.py", "old.py")
        ]
        assert chromium.execute_script(READ_DIFF_SCRIPT) == expected
        counts = project.git("diff", "--minimal", "--numstat", commits[old], commits[new]).split()
        assert len(page.get_texts("ins.code")) == int(counts[0]) + int(counts[3])
    assert page.console_messages == []


@pytest.mark.full
def test_every_change_type_is_labelled(project, chromium):
    project.commit(
        {"moved.py": MODULE_SOURCE, "crlf": "one\n", "picture": b"\0old", "__proto__": "a\n"}
    )
    steps = [
        "mv moved.py here.py; echo 'last = 1' >>here.py",
        "rm docs/guide; chmod +x answer; ln -s answer link; printf 'b' >__proto__; touch empty",
        "printf 'one\\r\\n' >crlf; printf '\\0newer' >picture; printf 'caf\\351\\n' >latin",
        "yes | head -c 5000000 >huge",
    ]
    project.run_race(a="; ".join(steps), status=1)
    page = ReportPage(chromium, project)
    assert page.get_texts(".file summary") == [
        "__proto__+1 -1",
        "answer+0 -0executable",
        "crlf+1 -1",
        "docs/guide+0 -1deleted",
        "empty+0 -0new",
        "moved.py → here.py+1 -0",
        "hugenew",
        "latin+1 -0new",
        "link+1 -0new, symbolic link",
        "picture",
    ]
    assert page.get_texts(".aside")[:2] == ["no newline at the end", "CRLF"]
    assert page.get_texts(".file > p")[-2:] == ["too large to show, at 4.8 MiB", "binary, 6 bytes"]
    assert "caf\\xe9" in page.get_texts("ins.code")
    assert "return" in [text.strip() for text in page.get_texts(".code .k")]
    assert page.console_messages == []


def test_untrusted_text_is_escaped(project, chromium):
    print_command = f"echo {shlex.quote(INJECTION_TEXT)}"
    name = "<img src=x onerror=alert(1)>\u202e.html"
    write_command = build_write_command({name: f"{INJECTION_TEXT}\nif admin:\u202e\x1b[2J\n"})
    validate = f"--validate={print_command}; {VALIDATE}"
    project.run_race(
        validate,
        "--select=best",
        INJECTION_TEXT,
        a=f"{RIGHT}; {write_command}; {print_command}",
        b=WRONG,
    )
    page = ReportPage(chromium, project)
    assert page.get_texts("blockquote") == [INJECTION_TEXT]
    assert INJECTION_TEXT in page.get_texts("#validation pre")
    assert page.get_texts("ins.code")[:2] == [INJECTION_TEXT, "if admin:U+202EU+001B[2J"]
    assert page.get_texts(".file .key")[0] == "<img src=x onerror=alert(1)>U+202E.html"
    assert page.get_texts("img, [onload]") == []
    assert chromium.title.startswith("a won")
    assert page.console_messages == []


@pytest.mark.full
def test_content_security_policy_blocks_injected_scripts(project, chromium):
    project.run_race(a=RIGHT)
    page = ReportPage(chromium, project)
    (page.path.parent / "other.js").write_text("document.title = 'owned'")
    markup = "<script>document.title = 'owned'</script><script src=other.js></script>"
    page.path.write_text(page.path.read_text().replace("<main>", markup + "<main>"))
    chromium.refresh()
    assert chromium.title.startswith("a won")
    assert sum("Content Security Policy" in message for message in page.console_messages) == 2


@pytest.mark.full
def test_page_is_navigable_by_keyboard(project, chromium):
    project.commit({"steps.py": MODULE_SOURCE})
    project.run_race("--select=best", a=RIGHT, b=f"{WRONG}; sed -i s/29$/30/ steps.py")
    page = ReportPage(chromium, project)
    for _ in range(30):
        page.press_keys(Keys.TAB)
        if page.focused_element.text == "b":
            break
    page.press_keys(Keys.ENTER)
    assert page.get_texts("ins.code") == ["wrong", "    return 30"]
    assert page.get_texts("ins .changed") == ["30"]

    page.press_keys("j", "j")
    assert page.focused_element.text.startswith("steps.py")
    page.press_keys(Keys.TAB, Keys.ENTER)
    assert "def step_0():" in page.get_texts(".code")
    page.press_keys("k", Keys.ENTER)
    assert len(page.get_texts(".file[open]")) == 1

    page.press_keys("[", "s")
    assert page.get_texts("ins.code") == ["right"]
    assert page.find_element("del.code").rect["y"] == page.find_element("ins.code").rect["y"]
    assert page.console_messages == []


@pytest.mark.full
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_page_fits_a_narrow_viewport_and_follows_the_color_scheme(project, chromium, theme):
    long_word = "w" * 300
    work = f"{RIGHT}; echo {long_word} >{long_word[:200]}; echo {long_word}"
    project.run_race(f"--validate=echo {long_word}; {VALIDATE}", long_word, **{"k" * 64: work})
    page = ReportPage(chromium, project, width=360, theme=theme)
    assert page.evaluate_expression("document.documentElement.scrollWidth") <= 360

    def is_dark():
        red = page.evaluate_expression(
            "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
        )
        return int(red) < 128

    assert is_dark() == (theme == "dark")
    page.press_keys("t")
    assert is_dark() != (theme == "dark")


@pytest.mark.full
def test_timeline_shows_repairs_and_replayed_attempts(project, chromium):
    repair_command = f"if grep -q wrong answer; then {RIGHT}; else {WRONG}; fi"
    project.run_race(
        "--repairs=1", a=f"{run_on_first_attempt(print_quota())}; {repair_command}", status=4
    )
    project.run_cli("resume")
    page = ReportPage(chromium, project)
    assert page.get_texts(".lanes .key") == ["a/1", "a"]
    steps = [title.partition(",")[0] for title in page.get_texts("rect title")]
    assert steps == ["agent", "agent", "validation failed", "repair", "validation passed"]


@pytest.mark.full
def test_long_diff_is_rendered_on_demand(project, chromium):
    project.run_race(a="seq 20000 >long", b="seq 20000 | tac >long", status=1)
    page = ReportPage(chromium, project)
    assert len(page.get_texts("ins.code")) == 1000
    page.find_element(".more").send_keys(Keys.ENTER)
    numbers = [str(number) for number in range(1, 20001)]
    assert page.get_texts("ins.code") == numbers
    page.select_diff_sides("a", "b")
    assert chromium.execute_script(READ_DIFF_SCRIPT) == [["long", numbers, numbers[::-1]]]


@pytest.mark.full
def test_file_changed_by_many_candidates_is_embedded_once(project, chromium):
    project.commit({"notes": "".join(f"line {number}\n" for number in range(1000))})
    edits = {f"c{number}": f"sed -i '{number}00s/$/!/' notes" for number in range(1, 9)}
    project.run_race(**edits, status=1)
    page = ReportPage(chromium, project)
    assert page.path.read_text().count("line 550") == 1
    page.select_diff_sides("c3", "c8")
    assert page.get_texts("ins.code") == ["line 299", "line 799!"]
