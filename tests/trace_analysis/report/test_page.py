"""The page as a reader uses it, in headless Chromium with no network, and once in Firefox."""

import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

import circuits
from planted_skills import around, of_margins
from trace_analysis import Plot, Reading, Signal, Watch, analyse, open_run
from trace_analysis.findings.records import Delay, Effect, Fork, Passage, Plasticity, Token
from trace_analysis.report import forks
from trace_analysis.report import page as rendering
from trace_analysis.report.document import (
    Chart,
    Document,
    Line,
    Panel,
    Passages,
    Picture,
    Table,
    Timeline,
)
from trace_analysis.store.results import Series
from trace_jax import Trajectory

HOSTILE = "</script><img src=x onerror='window.hit=1'><b>&amp;"
LAYERS = [f"state {index}" for index in range(48)]
IDLE = """async () => {
  do await new Promise((resume) => requestAnimationFrame(() => setTimeout(resume, 30)));
  while (document.body.ariaBusy === "true");
}"""


def forming(step):
    return circuits.weights(induction=0.3 * scipy.special.expit((step - 105) / 5))


def own(model, variables, batch, context, key):
    size = variables["params"]["query"][1, 2].max()
    flags = {HOSTILE: size > 8}
    return [
        Reading("odd", np.array([size, 1, 2]), labels=(HOSTILE, "one", "two"), flags=flags),
        *(Reading("deep", size + depth, layer=name) for depth, name in enumerate(LAYERS)),
    ]


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    with sync_playwright() as playwright:
        found = next(filter(None, map(shutil.which, names)), playwright.chromium.executable_path)
        if not Path(found).exists():
            pytest.fail(
                "No browser was found to test the page in. Put Chromium on the path, as "
                "`apt install chromium` does, or run `playwright install chromium`.",
                pytrace=False,
            )
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    task, out = circuits.task(), tmp_path_factory.mktemp("page") / "<i>run"
    task.token_names[:] = [f"<b>{number}" for number in range(circuits.TOKENS)]
    plots = [Plot(HOSTILE, ["odd"], y_label=HOSTILE), Plot("Deep", ["deep"], panels=["layer"])]
    mine = Signal("mine", own, jit=False, plots=plots, watch=[Watch(HOSTILE, "odd")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: None)
        how = {
            "signals": ["performance", "heads", "tokens", mine],
            "settings": {"heads.repeats": 8},
        }
        analyse(circuits.model(), task, Trajectory(range(0, 190, 10), forming), out, **how)
    return open_run(out)


class Reader:
    def __init__(self, browser, path, width=1300, **device):
        self.page = browser.new_page(viewport={"width": width, "height": 900}, **device)
        self.trouble = []
        self.page.set_default_timeout(60_000)
        self.page.on("console", lambda message: self.trouble.append(message.text))
        self.page.on("pageerror", lambda error: self.trouble.append(str(error)))
        self.page.on("request", lambda request: self._note(request.url, path))
        self.page.goto(path.as_uri())
        self.page.wait_for_selector("#no-charts", state="detached")

    def _note(self, url, path):
        if url != path.as_uri() and not url.startswith(("data:", "blob:")):
            self.trouble.append(url)

    def settle(self):
        self.page.evaluate(IDLE)

    def view(self, selector, index=0):
        view = self.page.locator(f"{selector} .view").nth(index)
        view.evaluate("node => node.scrollIntoView({block: 'center'})")
        self.settle()
        return view

    def drawn(self, view, expression):
        """What Plotly was given, as `plot.data` and `plot.layout`."""
        self.settle()
        return view.locator(".plot").evaluate(f"plot => {expression}")

    def point_at(self, view, x, y=None):
        """At values of the axes, as Plotly itself places them."""
        place = "[plot._fullLayout.xaxis, plot._fullLayout.yaxis].map((axis, i) => axis._offset + "
        place += (
            f"([{x}, {'null' if y is None else y}].map(v => v === null ? 20 : axis.l2p(v))[i]))"
        )
        (left, top), box = self.drawn(view, place), view.locator(".frame").bounding_box()
        self.page.mouse.move(box["x"] + left, box["y"] + top)
        return self.page.locator("#tip").inner_text()


@pytest.fixture(scope="module")
def opened(browser, run):
    return Reader(browser, run.report)


@pytest.fixture
def reader(opened):
    yield opened
    opened.settle()
    assert opened.trouble == []
    assert opened.page.evaluate("window.hit") is None
    opened.page.evaluate("for (const id of ['whole', 'unmark', 'linear']) window[id].click()")
    opened.page.evaluate("document.querySelectorAll('.restore').forEach(node => node.click())")


def test_a_finding_leads_to_its_figure_with_its_interval_marked(reader, run):
    (phase,) = run.findings.phases
    assert "as an induction head forms" in reader.page.locator(".card h3").inner_text()
    reader.page.locator(".card p", has_text="Validation loss fell").get_by_text("figure").click()
    view = reader.page.locator("#figure-loss-and-perplexity .view").first
    assert 0 < view.bounding_box()["y"] < 700
    marked = "plot.layout.shapes.filter(s => s.name == 'marked').map(s => [s.x0, s.x1])"
    assert reader.drawn(view, marked) == [[phase.before, phase.after]]
    assert phase.before < 105 < phase.after


def test_hovering_gives_the_value_and_its_error_and_moves_every_cursor(reader, run):
    loss = run.array("performance", "loss").sel(split="val", step=100)
    tip = reader.point_at(reader.view("#figure-loss-and-perplexity"), 102)
    value, error = next(row for row in tip.splitlines() if "val:" in row)[5:].split(" ± ")
    assert tip.startswith("step 100\n")
    assert (float(value), float(error)) == (
        pytest.approx(float(loss), rel=1e-3),
        pytest.approx(float(loss.stderr), rel=0.05),
    )
    other = reader.page.locator("#figure-prediction-accuracy .view").first
    at_100 = reader.drawn(other, "plot._fullLayout.xaxis._offset + plot._fullLayout.xaxis.l2p(100)")
    cursor, frame = (other.locator(part).bounding_box()["x"] for part in (".cursor", ".frame"))
    assert cursor - frame == pytest.approx(at_100, abs=1)


def test_the_axis_is_switched_and_zoomed_and_a_series_hidden(reader):
    view = reader.view("#figure-loss-and-perplexity")
    lines = "plot.data.filter(trace => trace.mode == 'lines' && trace.x.length).map(t => t.x)"
    assert reader.drawn(view, lines) == [list(range(0, 190, 10))] * 2
    reader.page.click("#log")
    places, _ = reader.drawn(view, lines)
    assert places[16] - places[8] == pytest.approx(places[8] - places[4]) == np.log10(2)
    assert reader.point_at(view, places[8]).startswith("step 80\n")
    reader.page.click("#linear")
    reader.point_at(view, 50)
    reader.page.mouse.down()
    reader.point_at(view, 120)
    reader.page.mouse.up()
    reader.page.locator("#figure-loss-and-perplexity").get_by_role("button", name="train").click()
    assert len(reader.drawn(view, lines)) == 1
    far = reader.view("#figure-where-heads-attend")
    assert reader.drawn(far, "plot.layout.xaxis.range") == pytest.approx([50, 120], abs=2)


def test_a_click_on_a_head_shows_its_curve_and_its_attention_before_and_after(reader, run):
    figure = "#figure-where-heads-attend"
    assert "L1H2: " in reader.point_at(reader.view(figure), 150, 5)
    reader.page.mouse.down()
    reader.page.mouse.up()
    curve = reader.drawn(
        reader.view(f"{figure} .detail"), "plot.data.find(t => t.line?.width > 1).y"
    )
    scores = run.array("heads", "induction").sel(label="L1H2")
    assert curve == pytest.approx(scores.values.tolist(), rel=1e-3)
    views = [reader.view(f"{figure} .attention", side) for side in (0, 1)]
    before, after = (np.array(reader.drawn(view, "plot.data[0].z")) for view in views)
    stored = run.array("heads", "attention").sel(head="L1H2")
    np.testing.assert_allclose(before, stored.sel(step=0), atol=0.006)
    np.testing.assert_allclose(after, stored.sel(step=180), atol=0.006)
    tokens = [name.partition(": ")[2] for name in stored.coords["query"].values]
    follower = tokens.index(tokens[13]) + 1
    assert before[13, follower] < 0.1 < 0.9 < after[13, follower]
    assert f"from 13: {tokens[13]}\nto {follower}: " in reader.point_at(views[1], follower, 13)
    assert views[1].locator(".ytick text").first.text_content() == f"0: {tokens[0]}"


def test_all_48_layers_are_in_the_grid_and_in_the_figure_for_papers(reader, run):
    grid = reader.drawn(reader.view("#figure-deep"), "plot.data[0].z")
    np.testing.assert_allclose(np.array(grid)[:, 0], np.arange(48), atol=1e-3)
    assert [axes.get_ylabel().lower() for axes in run.figure("deep").axes] == LAYERS


def test_users_text_stays_text_everywhere(reader):
    figure = reader.page.locator("figure", has=reader.page.get_by_role("heading", name=HOSTILE))
    selector = "#" + figure.get_attribute("id")
    assert f"{HOSTILE}: 9 ({HOSTILE})" in reader.point_at(reader.view(selector), 180)
    assert figure.locator(".legend button").first.inner_text() == HOSTILE
    figure.get_by_role("button", name="Grid").click()
    start, end = reader.view(selector).locator(".ytick text").first.text_content().split("…")
    assert HOSTILE.startswith(start) and HOSTILE.endswith(end) and "<b>&amp;" in end
    token = reader.page.locator(".passage .gain").last
    token.hover()
    assert token.inner_text().startswith("<b>")
    assert (reader.page.title(), reader.page.locator("img, b, i").count()) == ("<i>run", 0)


WIDTHS = "plot.data.filter(trace => trace.mode == 'lines' && trace.x.length).map(t => t.line.width)"
HEADS, LOSS = "#figure-where-heads-attend", "#figure-loss-and-perplexity"


def click_on_head(reader, row):
    reader.point_at(reader.view(HEADS), 150, row)
    reader.page.mouse.down()
    reader.page.mouse.up()


def picked(reader):
    return [
        text.split(":")[0]
        for text in reader.page.locator(".detail > h4:first-child").all_inner_texts()
    ]


def test_a_pick_holds_in_every_figure_and_view_until_a_second_click_or_escape(reader):
    click_on_head(reader, 5)
    assert len(picked(reader)) > 1 and set(picked(reader)) == {"L1H2"}
    steps = reader.page.locator(f"{HEADS} .attention select")
    steps.first.select_option(index=1)
    click_on_head(reader, 1)
    assert set(picked(reader)) == {"L0H1"}
    assert steps.first.evaluate("node => node.selectedIndex") == 1
    reader.page.locator(HEADS).get_by_role("button", name="Lines", exact=True).click()
    assert reader.drawn(reader.view(HEADS), WIDTHS)[:6] == [1.7, 3, 1.7, 1.7, 1.7, 1.7]
    reader.page.locator(HEADS).get_by_role("button", name="Grid").click()
    click_on_head(reader, 1)
    assert picked(reader) == []
    click_on_head(reader, 2)
    reader.page.keyboard.press("Escape")
    assert picked(reader) == []


@pytest.mark.parametrize("width", [1300, 360])
def test_a_link_brings_out_one_line_in_view_and_in_focus_and_leads_back(reader, width):
    reader.page.set_viewport_size({"width": width, "height": 700})
    link = reader.page.locator(".card p", has_text="Validation loss fell").get_by_text("figure")
    link.press("Enter")
    view, other = (reader.page.locator(f"{LOSS} .view").nth(index) for index in (0, 1))
    assert view.locator(".frame").evaluate("node => node == document.activeElement")
    bar, title = (reader.page.locator(x).bounding_box() for x in ("nav", f"{LOSS} h3"))
    assert bar["y"] + bar["height"] <= title["y"] < view.bounding_box()["y"] < 400
    assert (3 in reader.drawn(view, WIDTHS), 3 in reader.drawn(other, WIDTHS)) == (True, False)
    reader.page.click("#back")
    assert link.evaluate("node => node == document.activeElement")
    reader.page.set_viewport_size({"width": 1300, "height": 900})


def test_typing_one_end_past_the_other_keeps_what_was_typed(reader):
    view = reader.view(LOSS)
    for end, time in [("#from", 10), ("#to", 50), ("#from", 100), ("#to", 150)]:
        reader.page.fill(end, str(time))
        reader.page.keyboard.press("Enter")
    assert reader.drawn(view, "plot.layout.xaxis.range") == pytest.approx([100, 150], abs=1)


def read_by_keys(reader, view, *keys):
    view.locator(".frame").focus()
    for key in keys:
        reader.page.keyboard.press(key)
    return reader.page.locator("#tip").inner_text()


def test_the_keyboard_alone_reads_lines_grids_attention_and_tokens(reader, run):
    view, said = reader.view(LOSS), reader.point_at(reader.view(LOSS), 110)
    assert read_by_keys(reader, view, "Home", "PageDown", "ArrowRight") == said
    tip = read_by_keys(reader, reader.view(HEADS), "End", *["ArrowDown"] * 5)
    score = float(run.array("heads", "induction").sel(label="L1H2", step=180))
    assert float(re.search(r"step 180\nL1H2: (\S+)", tip)[1]) == pytest.approx(score, rel=1e-3)
    reader.page.keyboard.press("Enter")
    attention = reader.view(f"{HEADS} .attention")
    tip = read_by_keys(reader, attention, "ArrowRight", "ArrowDown", "ArrowDown", "ArrowRight")
    assert re.match(r"from 2: .*\nto 1: ", tip)
    passage = reader.page.locator(".passage").first
    passage.focus()
    reader.settle()
    reader.page.keyboard.press("End")
    last = passage.locator("[data-tip]").last.get_attribute("data-tip")
    assert reader.page.locator("#tip").inner_text().endswith(last)


def test_a_finger_reads_picks_and_restores(browser, run):
    reader = Reader(browser, run.report, width=390, has_touch=True)
    view, figure = reader.view(LOSS), reader.page.locator(LOSS)
    view.locator(".frame").tap()
    assert reader.page.locator("#tip").inner_text().startswith("step ")
    figure.get_by_role("button", name="val", exact=True).click(modifiers=["Shift"])
    assert len(reader.drawn(view, WIDTHS)) == 1
    figure.get_by_role("button", name="Show all lines").tap()
    assert len(reader.drawn(view, WIDTHS)) == 2
    reader.view(HEADS).locator(".frame").tap()
    assert picked(reader)
    reader.page.locator(HEADS).get_by_role("button", name="Close").tap()
    assert (picked(reader), reader.trouble) == ([], [])


def test_printing_draws_every_figure_without_scrolling(browser, run):
    reader = Reader(browser, run.report)
    undrawn = "() => document.querySelectorAll('.plot:not(:has(.trace, .hm))').length"
    assert reader.page.evaluate(undrawn) > 10
    # The printer takes the page as it is once these listeners return.
    reader.page.evaluate(f"addEventListener('beforeprint', () => window.undrawn = ({undrawn})())")
    reader.page.pdf()
    assert (reader.page.evaluate("window.undrawn"), reader.trouble) == (0, [])


def test_each_saved_table_links_to_its_file(reader, run):
    links = reader.page.locator(".table a.file").evaluate_all("all => all.map(a => a.textContent)")
    assert {run.path / link for link in links} == set(run.path.glob("tables/*")) != set()


def test_a_phone_needs_no_sideways_scrolling(reader):
    reader.page.set_viewport_size({"width": 360, "height": 700})
    view = reader.view("#figure-where-heads-attend")
    assert reader.drawn(view, "plot.layout.width") < 360
    assert reader.page.evaluate("document.documentElement.scrollWidth") <= 360
    reader.page.set_viewport_size({"width": 1300, "height": 900})


def reader_of(browser, folder, time, blocks):
    (folder / "report.html").write_text(rendering.rendered(Document("made up", time, list(blocks))))
    return Reader(browser, folder / "report.html")


def test_a_long_table_is_searched_by_every_word(browser, tmp_path):
    rows = [[f"Dog {n}", "learned" if n % 2 else "forgotten"] for n in range(10, 40)]
    time, table = Timeline("step", 1, np.arange(4)), Table("Examples", ["text", "fate"], rows)
    page = reader_of(browser, tmp_path, time, [table]).page
    page.get_by_role("searchbox").fill("LEARNED 2")
    shown = page.locator("td:first-child:visible").all_inner_texts()
    assert shown == [f"Dog {n}" for n in (21, 23, 25, 27, 29)]
    assert page.locator(".table output").inner_text() == "5 of 30 rows"


def test_a_grid_gives_rows_their_whole_names_and_reads_each_of_hundreds(browser, tmp_path):
    time = Timeline("step", 1, np.arange(4))

    def grid(title, names):
        series = (Series(time.steps, np.full(4, at), np.zeros(4), {}) for at in range(len(names)))
        panel = Panel("", title, list(map(Line, names, series)), time)
        return Picture(title, Chart([panel], grid_rows="lines"))

    names = ["CHANGE_VERB", "feed_forward_10", "feed_forward_11", "Donaudampf" * 30 + "schiff"]
    heads = [f"L{layer}H{head}" for layer in range(24) for head in range(16)]
    reader = reader_of(browser, tmp_path, time, [grid("Names", names), grid("Heads", heads)])
    view = reader.view("#figure-names")
    *whole, long = view.locator(".ytick text").all_text_contents()
    assert whole == names[:3] and re.fullmatch("Donau.+….+schiff", long)
    left = view.locator(".frame").bounding_box()["x"]
    assert all(tick.bounding_box()["x"] >= left for tick in view.locator(".ytick text").all())
    tip = read_by_keys(reader, reader.view("#figure-heads"), "End", *["ArrowDown"] * 17)
    assert (tip, reader.trouble) == ("step 3\nL1H1: 17", [])


def test_a_small_constant_is_not_drawn_at_zero(browser, tmp_path):
    time = Timeline("step", 1, np.arange(4))
    line = Line("run", Series(time.steps, np.full(4, 0.001), np.zeros(4), {}))
    chart = Chart([Panel("", "Rate", [line], time)])
    reader = reader_of(browser, tmp_path, time, [Picture("Rate", chart)])
    low, high = reader.drawn(reader.view("#figure-rate"), "plot.layout.yaxis.range")
    assert 0 < low < 0.001 < high < 0.002


def test_an_axis_stops_at_its_top_and_the_tooltip_gives_the_true_value(browser, tmp_path):
    time = Timeline("step", 1, np.arange(4))
    line = Line("run", Series(time.steps, np.array([4, 1, 1e30, np.inf]), np.zeros(4), {}))
    panel = Panel("", "Loss", [line], time, log_y=True, top=100.0)
    reader = reader_of(browser, tmp_path, time, [Picture("Loss", Chart([panel]))])
    view = reader.view("#figure-loss")
    assert reader.drawn(view, "plot.layout.yaxis.range") == pytest.approx([0, 2], abs=0.2)
    assert "run: 1e+30" in reader.point_at(view, 2)


def test_a_delay_gives_its_interval_and_verdict(browser, tmp_path):
    effects = [
        Effect("x", 20, "B", 50, 30, 70, "delayed", 3, 0, 0),
        Effect("x", 40, "B", 200, 120, None, "delayed", 3, 1, 0),
    ]
    made = [Fork("x", e.step, {"B": Delay(e.delay, bool(e.censored))}) for e in effects]
    study = Plasticity("A", {"A": 0, "B": 90}, 10, made, {}, effects)
    time = Timeline("epoch", 10, np.array([0, 100]))
    blocks = forks.study_blocks({"": study}, {"x": HOSTILE}, time)
    reader = reader_of(browser, tmp_path, time, blocks)
    tip = reader.point_at(reader.view("#figure-plasticity-windows"), 4)
    assert f"{HOSTILE}: at least 20 epochs, 95% interval 12 or more (delayed)" in tip
    assert reader.trouble == []


def test_logarithmic_axes_lose_no_value_and_each_tick_is_where_its_number_is(browser, tmp_path):
    """Zoomed in, every value is positive, so the axes are Plotly's own."""
    steps = np.array([0, 1, 2, 3, 10, 20, 50, 100, 200, 500, 1000])
    values = np.array([-100, -10, 0, 1, 10, 20, 50, 100, 200, 500, 1000.0])
    time, line = Timeline("step", 1, steps), Line("x", Series(steps, values, 0 * values, {}))
    chart = Chart([Panel("", "Value", [line], time, log_y=True)])
    reader = reader_of(browser, tmp_path, time, [Picture("Signed", chart)])
    view = reader.view("#figure-signed")
    pixels = """[plot._fullLayout.xaxis, plot._fullLayout.yaxis].map(axis => [
        plot.data.find(trace => trace.x.length)[axis._id].map(value => axis.d2p(value)),
        axis._vals.map(tick => [tick.text, axis.l2p(tick.x)]),
    ])"""

    def ticks_on_values(shown):
        found = []
        for numbers, (places, ticks) in zip(shown, reader.drawn(view, pixels), strict=True):
            place_of = dict(zip(numbers, places, strict=True))
            at = {float(text.replace(",", "").replace("−", "-")): place for text, place in ticks}
            found.append(at.keys() & place_of.keys())
            assert [at[x] for x in found[-1]] == pytest.approx([place_of[x] for x in found[-1]])
        return found

    across, up = ticks_on_values([steps, values])
    assert (across >= {0, 10, 1000}, up >= {-100, 0, 100}) == (True, True)
    reader.page.fill("#from", "20")
    reader.page.keyboard.press("Enter")
    assert reader.drawn(view, "[plot.layout.xaxis.type, plot.layout.yaxis.type]") == ["log"] * 2
    assert all(ticks >= {100, 1000} for ticks in ticks_on_values([steps[4:], values[4:]]))
    assert reader.point_at(view, np.log10(190)).startswith("step 200\nx: 200")
    assert reader.trouble == []


FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
LONG = "Donaudampf" * 30


@pytest.fixture(scope="module")
def skilled(tmp_path_factory):
    margins = {LONG: around([-2] * 5 + [2] * 3), HOSTILE: around([2, 2] + [-2] * 6, seed=1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: None)
        signals = ["skills", "probes"]
        return of_margins(tmp_path_factory.mktemp("boards"), margins, signals=signals)


def test_the_timeline_draws_and_reads_each_skills_interval(browser, skilled):
    reader = Reader(browser, skilled.report)
    view = reader.view("#figure-when")
    bars = reader.drawn(view, "plot.data.filter(t => t.line?.width > 5).map(t => [t.y[0], ...t.x])")
    assert bars == [[0, 10, 20], [1, 40, 50]]
    tip = read_by_keys(reader, view, "ArrowDown")
    assert tip.startswith(f"{HOSTILE}: half of the fall by about step 15 (95% interval: 10 to 20)")
    assert "half of the rise by about step 45" in read_by_keys(reader, view, "ArrowDown")
    assert (reader.page.evaluate("window.hit"), reader.trouble) == (None, [])


def test_a_board_fits_a_phone_and_leads_to_its_evidence_by_touch(browser, skilled):
    reader = Reader(browser, skilled.report, width=360, has_touch=True)
    assert reader.page.locator(".board h2").all_inner_texts() == [
        f"{HOSTILE} Lost",
        f"{LONG} Gained",
    ]
    reader.view(".tile").locator(".frame").tap()
    assert reader.page.locator("#tip").inner_text().startswith("step ")
    reader.page.locator(".tile").first.get_by_text("figure").tap()
    assert 0 < reader.page.locator("#figure-skill-accuracy").bounding_box()["y"] < 300
    assert reader.page.evaluate("document.documentElement.scrollWidth") <= 360
    assert reader.trouble == []


def test_a_skipped_signal_has_its_reason_and_no_empty_figure(browser, skilled):
    reader = Reader(browser, skilled.report)
    reader.page.select_option("#go", label="Data and settings")
    reason = reader.page.get_by_text("Skipped probes: the data has no word labels")
    assert 0 < reason.bounding_box()["y"] < 900
    assert reader.page.locator("figure:not(:has(.view))").count() == 0


def test_long_tokens_wrap_on_a_phone(browser, tmp_path):
    passage = Passage(0, "drawn at random", (Token(LONG, (3.0, 1.0)),) * 3)
    blocks = [Passages("Tokens", "", "Record", [passage], True, "tokens")]
    page = reader_of(browser, tmp_path, Timeline("step", 1, np.arange(4)), blocks).page
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator(".passage .scored").first.hover()
    tip = page.locator("#tip").bounding_box()
    assert tip["x"] + tip["width"] <= 360 >= page.evaluate("document.documentElement.scrollWidth")


def test_a_fork_that_never_gets_there_is_an_open_arrow_and_a_lower_bound(browser, tmp_path):
    never = Effect("x", 20, "B", 80, 80, None, "delayed", 3, 3, 0)
    made = [Fork("x", 20, {"B": Delay(80, True)})]
    study, time = (
        Plasticity("A", {"A": 0, "B": 90}, 10, made, {}, [never]),
        Timeline("step", 1, np.array([0, 100])),
    )
    reader = reader_of(
        browser, tmp_path, time, forks.study_blocks({"": study}, {"x": "x frozen"}, time)
    )
    view = reader.view("#figure-plasticity-windows")
    assert reader.drawn(view, "plot.data[0].marker.symbol") == ["triangle-up-open"]
    assert "x frozen: at least 80 steps" in read_by_keys(reader, view, "Home")


@pytest.fixture
def firefox(tmp_path):
    """Sends it a command of WebDriver BiDi, since Playwright drives only a build of its own."""
    command = [FIREFOX, "--headless", "--profile", tmp_path, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(x.split()[-1] for x in process.stderr if "listening on ws://" in x)
            with connect(f"{address}/session", max_size=None, proxy=None) as socket:
                numbers = itertools.count()

                def send(method, **params):
                    socket.send(
                        json.dumps({"id": next(numbers), "method": method, "params": params})
                    )
                    reply = json.loads(socket.recv(120))
                    assert reply["type"] == "success", reply
                    return reply["result"]

                send("session.new", capabilities={})
                yield send
        finally:
            process.terminate()


def test_firefox_draws_the_first_screen_and_reads_it_by_keyboard(firefox, skilled):
    tab = firefox("browsingContext.create", type="tab")
    firefox("browsingContext.navigate", url=skilled.report.as_uri(), wait="complete", **tab)

    def value_of(script):
        found = firefox("script.evaluate", expression=script, target=tab, awaitPromise=True)
        assert found["type"] == "success", found
        return found["result"].get("value")

    wait = f"while (document.getElementById('no-charts')) await ({IDLE})(); await ({IDLE})();"
    value_of(f"(async () => {{ {wait} document.querySelector('#figure-when .frame').focus() }})()")
    assert value_of("document.querySelectorAll('#figure-when .trace').length") == 6
    down = [{"type": kind, "value": "\ue015"} for kind in ("keyDown", "keyUp")]
    firefox("input.performActions", actions=[{"type": "key", "id": "keys", "actions": down}], **tab)
    assert "half of the fall by about step 15" in value_of(
        "document.getElementById('tip').innerText"
    )
    assert value_of("window.hit") is None


# `make test` cannot install it everywhere, and CI does.
test_firefox_draws_the_first_screen_and_reads_it_by_keyboard.__test__ = bool(FIREFOX)
