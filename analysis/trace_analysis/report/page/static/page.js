// The page: each figure with its views and controls, the links of the findings, and the start.

const MOST_IN_LEGEND = 24;

const titleOf = ({ title, yLabel }) => [title, yLabel].filter(Boolean).join(" · ");
const valuesOf = (panel) => panel.lines.filter((line) => line.role === "value");
const isOverTime = ({ kind }) => !["delays", "cells"].includes(kind);
const namesOf = (lines) => [...new Set(lines.map((line) => line.name))];

function chooser(label, options, chosen, choose) {
  const select = element("select", { onchange: () => choose(select.selectedIndex) }, ...options.map((text) => element("option", {}, text)));
  select.selectedIndex = chosen;
  return element("label", {}, `${label} `, select);
}

/** A head's attention at two checkpoints. They start as those around the marked interval, or as the first and the last. */
function attentionOf(head, choice) {
  const { times, examples } = report.patterns;
  const [from, to] = axis.marked ?? [-Infinity, Infinity];
  choice.before = Math.max(0, times.findLastIndex((time) => time <= from));
  choice.after = Math.min(times.length - 1, firstFrom(times, to));
  const chosen = (field) => (index) => {
    choice[field] = index;
    redraw();
  };
  const names = times.map(when);
  const sides = times.length > 1 ? { before: "Before", after: "After" } : { after: "Attention" };
  const views = Object.entries(sides).map(([side, title]) => {
    const view = new View(title, attentionKind(head, choice, side));
    view.node.firstChild.firstChild.replaceChildren(chooser(title, names, choice[side], chosen(side)));
    return view;
  });
  const example = chooser(`${head}'s attention on`, examples.map(({ title }) => title), choice.example, chosen("example"));
  example.lastChild.style.maxWidth = "none";
  const node = element(
    "div", {}, element("h4", {}, example),
    element("div", { className: "panels attention" }, ...views.map((view) => view.node)),
    element("p", { className: "aside" }, "Each row is a position, and shows the share of its attention that goes to each column. Of a long example, only the numbered positions are kept."),
  );
  return { node, views };
}

/** Its panels as lines or as a grid, its legend, and the row that was picked. */
class Figure {
  constructor(node, data) {
    this.data = data;
    this.state = { hidden: new Set(), focused: null, picked: null };
    this.attention = { example: 0 };
    this.byPanel = data.gridRows === "panels";
    this.values = data.panels.flatMap(valuesOf);
    this.rows = this.byPanel ? data.panels.map(({ title, yLabel }) => title || yLabel) : namesOf(this.values);
    this.controls = element("div", { className: "controls" });
    this.panels = element("div", { className: data.kind === "strips" ? "panels strips" : "panels" });
    this.detail = element("div", { className: "detail" });
    [this.views, this.detailViews] = [[], []];
    node.querySelector(".chart").append(this.controls, this.panels, this.detail);
    this.build(Boolean(data.gridRows));
  }

  build(isGrid) {
    this.isGrid = isGrid;
    this.views.forEach((view) => view.remove());
    this.views = this.isGrid ? this.gridViews() : this.data.panels.map((panel, index) => this.plainView(panel, index));
    this.panels.replaceChildren(...this.views.map((view) => view.node));
    const canSwitch = this.data.kind === "lines" && (this.rows.length > 2 || this.data.gridRows);
    const button = (label, asGrid) => element("button", { ariaPressed: String(asGrid === isGrid), onclick: () => this.build(asGrid) }, label);
    this.controls.replaceChildren(isGrid ? this.picker() : this.legend());
    if (canSwitch) this.controls.prepend(element("span", { className: "switch" }, button("Lines", false), button("Grid", true)));
    this.showPicked();
  }

  plainView(panel, index) {
    const { kind, panels } = this.data;
    if (kind === "delays") return new View(panel.title, delaysKind(this.data, panel, this.state));
    if (kind === "cells") return new View(panel.title, cellsKind(this.data, panel));
    // A long column of strips repeats the time axis now and then.
    const strip = { isStrip: true, isFirst: !index, isLast: index === panels.length - 1 || index % 8 === 7, height: panels.length > 4 ? 48 : 76 };
    const how = kind === "strips" ? strip : { isCrossing: kind === "crossing" };
    return new View(kind === "crossing" ? panel.title : titleOf(panel), linesKind(panel, this.state, how));
  }

  gridViews() {
    const { panels, kind, valueLabel } = this.data;
    const pick = (name) => this.pick(name);
    if (this.byPanel) {
      return namesOf(this.values).map((name) => {
        const rows = panels.flatMap((panel, index) => valuesOf(panel).filter((line) => line.name === name).map((line) => ({ ...line, name: this.rows[index] })));
        const columns = [...new Set(panels.flatMap((panel) => panel.columns))].sort((a, b) => a - b);
        return new View(titleOf({ title: name, yLabel: panels[0].title && panels[0].yLabel }), gridKind({ ...panels[0], columns }, rows, this.state, pick));
      });
    }
    return panels.map((panel) => {
      const rows = valuesOf(panel);
      const title = [titleOf(panel), valueLabel && `colour: ${valueLabel}`].filter(Boolean).join(" · ");
      const isLayout = panel.columns.length === 1 && rows.every((line) => /^L\d+H\d+$/.test(line.name));
      return new View(title, isLayout ? headsKind(rows, this.state, pick) : gridKind(panel, rows, this.state, pick, { upward: kind === "heatmap" }));
    });
  }

  picker() {
    const label = chooser("Click a row for its curve, or choose", ["…", ...this.rows], 0, (index) => this.pick(this.rows[index - 1] ?? null));
    this.select = label.lastChild;
    return label;
  }

  /** A click hides or shows a line, and with the shift key shows it alone. */
  legend(lines = this.data.panels.flatMap((panel) => panel.lines), state = this.state) {
    const named = new Map(lines.filter((line) => line.role !== "seed").map((line) => [line.name, line]));
    const isListed = this.data.kind !== "strips" && named.size > 1;
    const buttons = [...(isListed ? named : [])].filter(([name]) => name).map(([name, line]) => {
      const onclick = (event) => {
        if (event.shiftKey) state.hidden = new Set(namesOf(this.values).filter((other) => other !== name));
        else if (!state.hidden.delete(name)) state.hidden.add(name);
        buttons.forEach((button) => (button.ariaPressed = String(!state.hidden.has(button.value))));
        redraw();
      };
      return element("button", { value: name, ariaPressed: String(!state.hidden.has(name)), title: "Click to hide, or shift-click to show alone", onclick }, swatch(line), name);
    });
    const list = element("div", { className: "legend" }, ...buttons, ...this.marksUsed(lines));
    if (buttons.length <= MOST_IN_LEGEND) return list;
    return element("details", { className: "legend" }, element("summary", {}, `${buttons.length} lines`), list);
  }

  marksUsed(lines) {
    if (!isOverTime(this.data)) return [];
    const { panels } = this.data;
    const key = (...children) => element("span", { className: "key" }, ...children);
    const shadings = [...new Set(panels.flatMap((panel) => panel.shadings.map(([, , kind]) => kind)))]
      .map((kind) => key(element("span", { className: "swatch", style: `border-top: 11px solid ${report.shadings[kind]}66` }), kind));
    const used = {
      "✕ flagged": lines.some((line) => flaggedOf(line).length),
      "╷ undefined": lines.some((line) => line.y.includes(null)),
      "┊ stage complete": panels.some((panel) => panel.stages.length),
      "╎ crossing": panels.some((panel) => panel.crossing !== null),
      "orange bar: damaged checkpoint": panels.some((panel) => panel.gaps.length),
    };
    return [...shadings, ...Object.keys(used).filter((text) => used[text]).map((text) => key(text))];
  }

  pick(name) {
    this.state.picked = name;
    this.showPicked();
    redraw();
    if (name !== null) this.detail.scrollIntoView({ block: "nearest" });
  }

  /** The panels that a row has, with only its own lines and their references. */
  panelsOf(row) {
    if (this.byPanel) return [this.data.panels[this.rows.indexOf(row)]];
    const isOwn = (line) => (line.role === "reference" ? [row, ""].includes(line.of) : line.name === row);
    const plain = (line) => ({ ...line, colour: line.role === "reference" ? GREY : "#0072b2", dash: "solid" });
    return this.data.panels.filter((panel) => valuesOf(panel).some(isOwn))
      .map((panel) => ({ ...panel, yLabel: this.data.valueLabel || panel.yLabel, lines: panel.lines.filter(isOwn).map(plain) }));
  }

  showPicked() {
    this.detailViews.forEach((view) => view.remove());
    this.detailViews = [];
    this.detail.replaceChildren();
    const row = this.isGrid ? this.state.picked : null;
    if (this.select) this.select.selectedIndex = this.rows.indexOf(row) + 1;
    if (row === null) return;
    const panels = this.panelsOf(row);
    const state = { hidden: new Set(), focused: this.byPanel ? this.state.focused : null };
    this.detailViews = panels.map((panel) => new View(titleOf(panel), linesKind(panel, state, { height: 136 })));
    const curves = element("div", { className: "panels" }, ...this.detailViews.map((view) => view.node));
    this.detail.append(element("h4", {}, row), this.legend(panels.flatMap((panel) => panel.lines), state), curves);
    if (report.patterns?.heads.includes(row) && this.values.some((line) => line.isHead)) {
      const { node, views } = attentionOf(row, this.attention);
      this.detail.append(node);
      this.detailViews.push(...views);
    }
  }

  /** Brings out one line of one panel, and returns the node that shows it. */
  focus(panel, name) {
    this.state.hidden.delete(name);
    this.state.focused = name;
    this.state.picked = this.byPanel ? this.rows[panel] : name;
    this.build(this.isGrid);
    return this.isGrid ? this.detail : this.views[panel].node;
  }
}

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
  for (const { panels } of Object.values(report.figures).filter(isOverTime)) {
    for (const panel of panels) {
      panel.columns = report.times[panel.columns];
      for (const line of panel.lines) line.x = report.times[line.x];
    }
  }
}

function showControls() {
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
    token.onpointerenter = (event) => showTip(event, { rows: [token.textContent, token.dataset.tip] });
    token.onpointerleave = hideTip;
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
