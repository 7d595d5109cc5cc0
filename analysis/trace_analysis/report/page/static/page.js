// The page: its controls, the links of the findings, the tables' search, printing, and the start.

const byId = (id) => document.getElementById(id);
const every = (selector, node = document) => [...node.querySelectorAll(selector)];
const figures = new Map();

function unpacked(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

/** In the payload, a line or a panel names its times by their index in a shared list. */
function resolveTimes() {
  for (const { panels } of Object.values(report.figures).filter(isOfSeries)) {
    for (const panel of panels) {
      panel.columns = report.times[panel.columns];
      for (const line of panel.lines) line.x = report.times[line.x];
    }
  }
}

/** Below the bar of controls, whose height depends on the window's width. */
function bringIntoView(node, block = "start") {
  for (let fold = node.closest("details"); fold; fold = fold.parentNode.closest("details")) fold.open = true;
  node.style.scrollMarginTop = `${document.querySelector("nav").offsetHeight + 8}px`;
  node.scrollIntoView({ block });
}

function goTo(node, block) {
  bringIntoView(node, block);
  const taker = node.matches(".view") ? node.querySelector(".frame") : node;
  if (taker.tabIndex < 0) taker.tabIndex = -1;
  taker.focus({ preventScroll: true });
}

/** Marks the finding's interval in every chart, and goes to its own line. */
function follow(link) {
  const [{ line = null, from, to }, figure, panel] = [link.dataset, link.hash.slice(1), Number(link.dataset.panel)];
  const marked = from === undefined ? null : [Number(from), Number(to)];
  const isInView = !marked || (marked[0] >= state.shown[0] && marked[1] <= state.shown[1]);
  update({
    finding: { link, marked, figure, panel, line },
    picked: line === null ? state.picked : figures.get(figure).rowOf(panel, line),
    shown: isInView ? state.shown : axis.whole,
    hidden: Object.fromEntries(Object.entries(state.hidden).filter(([legend]) => legend.split(" ")[0] !== figure)),
    attention: { ...state.attention, before: null, after: null },
  });
  history.pushState(null, "", link.hash);
  bringIntoView(byId(figure));
  goTo(byId(figure).querySelector(".linked") ?? byId(figure), line === null ? "start" : "nearest");
}

function zoomToMark() {
  const [from, to] = state.finding.marked;
  const room = to - from || (axis.whole[1] - axis.whole[0]) / 10;
  update({ shown: [Math.max(axis.whole[0], from - room), Math.min(axis.whole[1], to + room)] });
}

/** The end that was typed stands. If it passes the other, that goes to the run's own end. */
function zoomTo(side, time) {
  const typed = (ends) => (side ? [ends[0], time] : [time, ends[1]]);
  update({ shown: [typed(state.shown), typed(axis.whole), state.shown].find(([from, to]) => from < to) ?? state.shown });
}

function wireControls() {
  const control = (id, onclick, show = () => {}) => bound(Object.assign(byId(id), { onclick }), show);
  control("log", () => update({ log: true }), (node) => (node.ariaPressed = String(state.log)));
  control("linear", () => update({ log: false }), (node) => (node.ariaPressed = String(!state.log)));
  control("whole", () => update({ shown: axis.whole }), (node) => (node.hidden = state.shown.every((end, i) => end === axis.whole[i])));
  control("zoom", zoomToMark, (node) => (node.hidden = !state.finding?.marked));
  control("back", () => goTo(state.finding.link, "center"));
  control("unmark", () => update({ finding: null, picked: null }));
  bound(byId("marked"), (node) => {
    const ends = [...new Set(state.finding?.marked ?? [])].map(timeText);
    node.hidden = !state.finding;
    node.firstChild.textContent = ends.length ? `Marked: ${ends.join(" to ")}` : "";
  });
  for (const [side, id] of ["from", "to"].entries()) {
    const input = bound(byId(id), (node) => (node.value = Number(state.shown[side].toFixed(1))));
    input.onchange = () => zoomTo(side, input.valueAsNumber);
  }
  for (const node of every("nav > .switch, nav > .range, nav > .hint")) node.hidden = hasOneTime();
  byId("go").onchange = ({ target }) => {
    if (target.value) bringIntoView(byId(target.value));
    target.value = "";
  };
  for (const link of every("a.to")) {
    link.onclick = (event) => {
      event.preventDefault();
      follow(link);
    };
  }
}

/** A row stays if it has every word that is typed. */
function wireSearch(input, index) {
  const rows = every("tbody tr", input.closest(".table")).map((node) => [node, [...node.cells].map((cell) => cell.textContent).join(" ").toLowerCase()]);
  input.oninput = () => updateIn("searches", index, input.value);
  boundTo(() => state.searches[index] ?? "", input.nextElementSibling, (count, typed) => {
    const words = typed.toLowerCase().split(/\s+/);
    for (const [node, text] of rows) node.hidden = !words.every((word) => text.includes(word));
    count.textContent = `${written(rows.filter(([node]) => !node.hidden).length)} of ${written(rows.length)} rows`;
  });
}

/** The arrow keys go from token to token. */
function wirePassage(passage) {
  const tokens = every("[data-tip]", passage);
  const tell = (token, where) => showTip(where, { rows: [token.textContent, token.dataset.tip] });
  for (const token of tokens) Object.assign(token, { onpointerenter: (event) => tell(token, event), onpointerleave: hideTip });
  let at = -1;
  passage.onblur = hideTip;
  passage.onkeydown = (event) => {
    if (!(event.key in ACROSS && tokens.length)) return;
    event.preventDefault();
    const token = tokens[(at = within(tokens, at + ACROSS[event.key]))];
    const { right, bottom } = token.getBoundingClientRect();
    tell(token, { clientX: right, clientY: bottom });
  };
}

/** The printer does not wait, so every view is drawn at once, at the paper's width. */
function wirePrinting() {
  bound(document.body, (body) => body.classList.toggle("printing", state.isPrinting));
  let unfolded = [];
  addEventListener("beforeprint", () => {
    unfolded = every("details:not([open]):has(figure)");
    for (const fold of unfolded) fold.open = true;
    update({ isPrinting: true });
    for (const node of every(".view")) viewOf.get(node).draw();
  });
  addEventListener("afterprint", () => {
    for (const fold of unfolded) fold.open = false;
    update({ isPrinting: false });
  });
}

function wire() {
  wireControls();
  wirePrinting();
  every("input[type=search]").forEach(wireSearch);
  every(".passage").forEach(wirePassage);
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.target.matches("input")) return;
    hideTip(event);
    update({ finding: null, picked: null });
  });
  addEventListener("scroll", hideTip, { passive: true });
  let width = innerWidth; // a phone's height changes with every scroll
  addEventListener("resize", () => width !== (width = innerWidth) && redraw());
}

const [data, library] = await Promise.all([unpacked("data"), unpacked("library")]);
Object.assign(report, JSON.parse(data));
document.head.append(element("script", { textContent: library }));
resolveTimes();
axis.whole = report.times.length ? extent(report.times.flatMap((times) => [times[0], times.at(-1)])) : [0, 0];
update({ log: report.axis.log, shown: axis.whole });
wire();
for (const [id, figure] of Object.entries(report.figures)) {
  figures.set(id, new Figure(id, figure, Boolean(byId(id).closest(".tile"))));
  byId(id).querySelector(".chart").append(...figures.get(id).nodes);
}
byId("no-charts").remove();
