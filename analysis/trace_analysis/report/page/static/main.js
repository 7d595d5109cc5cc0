// Unpacks the data and the library, makes the figures, and wires the controls and the links.

const byId = (id) => document.getElementById(id);
const figures = new Map();

function unpacked(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

/** In the payload, a line or a panel names its times by their index in a shared list. */
function resolveTimes() {
  for (const { panels } of Object.values(report.figures).filter(({ kind }) => kind !== "delays")) {
    for (const panel of panels) {
      panel.columns = report.times[panel.columns];
      for (const line of panel.lines) line.x = report.times[line.x];
    }
  }
}

function showAxis() {
  const isWhole = axis.shown.every((end, i) => end === axis.whole[i]);
  byId("log").ariaPressed = String(axis.log);
  byId("linear").ariaPressed = String(!axis.log);
  [byId("from").value, byId("to").value] = axis.shown.map((end) => (Number.isInteger(end) ? end : Number(end.toFixed(1))));
  byId("whole").hidden = isWhole;
  for (const control of document.querySelectorAll("nav > .switch, nav > .range, nav > .hint")) control.hidden = hasOneTime();
  byId("marked").hidden = !axis.marked;
  const ends = [...new Set(axis.marked ?? [])].map(timeText);
  byId("marked").firstChild.textContent = `Marked: ${ends.join(" to ")}`;
}

function unfocus() {
  for (const figure of figures.values()) figure.state.focused = null;
}

/** Marks the finding's interval in every chart, and goes to its own line. */
function follow(link) {
  const { panel, line, from, to } = link.dataset;
  const target = byId(link.hash.slice(1));
  for (let fold = target.closest("details"); fold; fold = fold.parentNode.closest("details")) fold.open = true;
  const marked = from === undefined ? null : [Number(from), Number(to)];
  const isInView = !marked || (marked[0] >= axis.shown[0] && marked[1] <= axis.shown[1]);
  unfocus();
  setAxis({ marked, shown: isInView ? axis.shown : axis.whole });
  const node = panel === undefined ? target : figures.get(target.id).focus(Number(panel), line);
  history.pushState(null, "", link.hash);
  target.scrollIntoView();
  if (node.getBoundingClientRect().bottom > innerHeight) node.scrollIntoView({ block: node.offsetHeight > innerHeight - 120 ? "start" : "end" });
  byId("back").onclick = () => link.scrollIntoView({ block: "center" });
}

function zoomToMark() {
  const [from, to] = axis.marked;
  const room = to - from || (axis.whole[1] - axis.whole[0]) / 10;
  setAxis({ shown: [Math.max(axis.whole[0], from - room), Math.min(axis.whole[1], to + room)] });
}

function zoomAsTyped() {
  const shown = [byId("from").valueAsNumber, byId("to").valueAsNumber];
  setAxis({ shown: shown[0] < shown[1] ? shown : axis.shown });
}

function wire() {
  document.addEventListener("axischange", showAxis);
  byId("log").onclick = () => setAxis({ log: true });
  byId("linear").onclick = () => setAxis({ log: false });
  byId("whole").onclick = () => setAxis({ shown: axis.whole });
  byId("from").onchange = byId("to").onchange = zoomAsTyped;
  byId("zoom").onclick = zoomToMark;
  byId("unmark").onclick = () => {
    unfocus();
    setAxis({ marked: null });
  };
  byId("go").onchange = ({ target }) => {
    byId(target.value)?.scrollIntoView();
    target.value = "";
  };
  for (const link of document.querySelectorAll("a.to")) {
    link.onclick = (event) => {
      event.preventDefault();
      follow(link);
    };
  }
  for (const token of document.querySelectorAll("[data-tip]")) {
    token.onpointerenter = (event) => showTip(event, [token.textContent, token.dataset.tip]);
    token.onpointerleave = (event) => event.pointerType === "touch" || hideTip();
  }
  addEventListener("scroll", hideTip, { passive: true });
  let width = innerWidth; // a phone's height changes with every scroll
  addEventListener("resize", () => width !== (width = innerWidth) && redraw());
}

const [data, library] = await Promise.all([unpacked("data"), unpacked("library")]);
Object.assign(report, JSON.parse(data));
document.head.append(element("script", { textContent: library }));
resolveTimes();
wire();
const whole = report.times.length ? extent(report.times.flatMap((times) => [times[0], times.at(-1)])) : [0, 0];
setAxis({ log: report.axis.log, whole, shown: whole });
for (const [id, figure] of Object.entries(report.figures)) figures.set(id, new Figure(byId(id), figure));
byId("no-charts").remove();
