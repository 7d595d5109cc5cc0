"""The page as a reader uses it, in headless Chromium with no network."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from playwright.sync_api import sync_playwright

import circuits
from trace_analysis import Plot, Reading, Signal, Watch, analyse, open_run
from trace_analysis.findings.records import Delay, Effect, Fork, Plasticity
from trace_analysis.report import forks
from trace_analysis.report import page as rendering
from trace_analysis.report.document import Chart, Document, Line, Panel, Picture, Timeline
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
    def __init__(self, browser, path):
        self.page, self.trouble = browser.new_page(viewport={"width": 1300, "height": 900}), []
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
    assert reader.view(selector).locator(".ytick text").first.text_content() == HOSTILE[:11] + "…"
    token = reader.page.locator(".passage .gain").last
    token.hover()
    assert token.inner_text().startswith("<b>")
    assert (reader.page.title(), reader.page.locator("img, b, i").count()) == ("<i>run", 0)


def test_a_phone_needs_no_sideways_scrolling(reader):
    reader.page.set_viewport_size({"width": 360, "height": 700})
    view = reader.view("#figure-where-heads-attend")
    assert reader.drawn(view, "plot.layout.width") < 360
    assert reader.page.evaluate("document.documentElement.scrollWidth") <= 360
    reader.page.set_viewport_size({"width": 1300, "height": 900})


def reader_of(browser, folder, time, blocks):
    (folder / "report.html").write_text(rendering.rendered(Document("made up", time, list(blocks))))
    return Reader(browser, folder / "report.html")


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
