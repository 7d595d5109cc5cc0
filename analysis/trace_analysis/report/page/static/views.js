// A view is one panel on the page. It is drawn when it nears the screen, and again when what it
// shows has changed. Plotly only draws: the cursor, the zoom and the tooltip span all the views.

const viewOf = new WeakMap();
const nearScreen = new Set();
const MARK = "#6a3fb5";

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    nearScreen[isIntersecting ? "add" : "delete"](viewOf.get(target));
  }
  drawSoon();
}, { rootMargin: "200px" });

let edition = 0; // counts the changes that every view must follow
let isDrawing = false;

/** A few views at a time, so that the page answers meanwhile. */
async function drawSoon() {
  if (isDrawing) return;
  isDrawing = true;
  document.body.ariaBusy = "true";
  try {
    for (let stale; (stale = [...nearScreen].find((view) => view.edition !== edition));) {
      await stale.draw();
      await new Promise((resume) => setTimeout(resume));
    }
  } finally {
    isDrawing = false;
    document.body.ariaBusy = "false";
  }
}

function redraw() {
  edition += 1;
  drawSoon();
}

function setAxis(changes) {
  Object.assign(axis, changes);
  document.dispatchEvent(new Event("axischange"));
  redraw();
}

/** `rows` are nodes or strings. */
function showTip(event, rows) {
  const tip = document.getElementById("tip");
  tip.hidden = !rows?.length;
  if (tip.hidden) return;
  tip.replaceChildren(...rows.map((row) => element("div", {}, row)));
  const { width, height } = tip.getBoundingClientRect();
  const room = document.documentElement.clientWidth;
  const left = event.clientX + 16 + width < room ? event.clientX + 16 : event.clientX - 16 - width;
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(event.clientY + 16, innerHeight - height - 4))}px`;
}

function showCursor(time) {
  for (const view of nearScreen) view.showCursor(time);
}

function hideTip() {
  showTip(null, []);
  showCursor(null);
}

class View {
  /**
   * `kind` says what is drawn. It has `height`, `margin`, `isTimed` and `plot(view)`, which gives
   * Plotly's traces and layout. `describe(x, y)` gives the tooltip at a place on the axes. It may
   * have `pick(x, y)` for a click, and `readout(time)` for the value under the shared cursor.
   */
  constructor(title, kind) {
    this.kind = kind;
    this.plot = element("div", { className: "plot" });
    this.cursor = element("div", { className: "cursor", hidden: true });
    this.brush = element("div", { className: "brush", hidden: true });
    this.output = element("output");
    this.frame = element("div", { className: "frame" }, this.plot, this.cursor, this.brush);
    this.frame.style.height = `${kind.height}px`;
    Object.assign(this.frame, { role: "img", ariaLabel: title });
    const header = element("header", {}, element("span", {}, title), this.output);
    this.node = element("div", { className: kind.pick ? "view picks" : "view" }, header, this.frame);
    this.frame.onpointermove = (event) => this.moved(event);
    this.frame.onpointerdown = (event) => this.pressed(event);
    this.frame.onpointerup = (event) => this.released(event);
    this.frame.onpointercancel = () => this.endDrag();
    this.frame.onpointerleave = (event) => event.pointerType === "touch" || hideTip();
    this.frame.ondblclick = () => kind.isTimed && setAxis({ shown: axis.whole });
    viewOf.set(this.node, this);
    watcher.observe(this.node);
  }

  remove() {
    watcher.unobserve(this.node);
    nearScreen.delete(this);
    Plotly.purge(this.plot);
    this.node.remove();
  }

  get inner() {
    const { l, r, t, b } = this.kind.margin;
    return { width: this.frame.clientWidth - l - r, height: this.kind.height - t - b };
  }

  async draw() {
    this.edition = edition;
    if (this.inner.width < 10) return;
    const { traces, layout } = this.kind.plot(this);
    this.ranges = [layout.xaxis.range, layout.yaxis.range].map((range) => [...range]);
    await Plotly.react(this.plot, traces, {
      width: this.frame.clientWidth, height: this.kind.height, showlegend: false,
      margin: { ...this.kind.margin, autoexpand: false },
      font: { family: "system-ui, sans-serif", size: 11, color: "#444444" }, ...layout,
    }, { staticPlot: true });
  }

  offset(event) {
    return event.clientX - this.frame.getBoundingClientRect().left;
  }

  /** Where an event is, as places on the two axes. */
  placeOf(event) {
    const [[left, right], [bottom, top]] = this.ranges;
    const across = (this.offset(event) - this.kind.margin.l) / this.inner.width;
    const down = (event.clientY - this.frame.getBoundingClientRect().top - this.kind.margin.t) / this.inner.height;
    return [left + Math.min(1, Math.max(0, across)) * (right - left), top + down * (bottom - top)];
  }

  showCursor(time) {
    if (!this.kind.isTimed) return;
    const [left, right] = axis.range;
    const across = (axis.scale.to(time) - left) / (right - left);
    this.cursor.hidden = time === null || across < 0 || across > 1;
    this.cursor.style.left = `${this.kind.margin.l + across * this.inner.width}px`;
    this.output.textContent = time === null ? "" : (this.kind.readout?.(time) ?? "");
  }

  moved(event) {
    if (!this.ranges) return;
    const { time = null, rows } = this.kind.describe(...this.placeOf(event), this) ?? {};
    showCursor(time);
    showTip(event, rows);
    if (this.start && this.kind.isTimed) {
      const [from, to] = extent([this.start, event].map((end) => this.offset(end)));
      this.brush.hidden = to - from < 8;
      Object.assign(this.brush.style, { left: `${from}px`, width: `${to - from}px` });
    }
  }

  pressed(event) {
    if (event.button || !this.ranges) return;
    this.start = event;
    this.frame.setPointerCapture(event.pointerId);
    this.moved(event);
  }

  released(event) {
    if (this.start && !this.brush.hidden) {
      const shown = extent([this.start, event].map((end) => axis.scale.from(this.placeOf(end)[0])));
      if (shown[0] < shown[1]) setAxis({ shown });
      hideTip();
    } else if (this.start) {
      this.kind.pick?.(...this.placeOf(event));
    }
    this.endDrag();
  }

  endDrag() {
    this.start = null;
    this.brush.hidden = true;
  }
}

/** A Plotly shape over the panel's whole height, between two times. */
function across(from, to, look) {
  const type = from === to ? "line" : "rect";
  return { type, x0: axis.scale.to(from), x1: axis.scale.to(to), yref: "paper", y0: 0, y1: 1, ...look };
}

/** What every chart over time has: the stages, the damaged checkpoints and the marked interval. */
function timeLayout(panel, view, { labelled = true, namesStages = true } = {}) {
  const isShown = (time) => time >= axis.shown[0] && time <= axis.shown[1];
  const stages = panel.stages.filter(([, time]) => isShown(time));
  const shapes = [
    ...stages.map(([, time]) => across(time, time, { line: { color: GREY, width: 1, dash: "dot" } })),
    ...panel.gaps.map((time) => across(time, time, { line: { color: "rgba(213,94,0,0.3)", width: 5 } })),
  ];
  if (axis.marked) {
    const look = { name: "marked", fillcolor: "rgba(106,63,181,0.1)", line: { color: MARK, width: 1.5 } };
    shapes.push(across(...axis.marked, look));
  }
  const annotations = [...new Set(stages.map(([, time]) => time))].map((time) => ({
    x: axis.scale.to(time), yref: "paper", y: 0, xanchor: "right", yanchor: "bottom", textangle: -90,
    text: literal(stages.filter(([, at]) => at === time).map(([name]) => name).join(", ")),
    showarrow: false, font: { size: 10, color: GREY },
  }));
  const title = { text: report.axis.unit + (axis.log ? " (log scale)" : ""), standoff: 4, font: { size: 11 } };
  const xaxis = plotlyAxis(axis.scale, axis.range, Math.max(2, view.inner.width / 70), {
    showticklabels: labelled, tickangle: 0, ...(labelled && { title }),
  });
  if (hasOneTime()) {
    Object.assign(xaxis, { tickvals: [axis.scale.to(axis.whole[0])], ticktext: [timeText(axis.whole[0])] });
  }
  return { xaxis, shapes, annotations: namesStages ? annotations : [] };
}

/** Of some sorted times, the one that lies nearest to a place on the time axis. */
function nearestTime(times, place) {
  const next = firstFrom(times, axis.scale.from(place));
  const distance = (time) => Math.abs(axis.scale.to(time) - place);
  return times.slice(Math.max(0, next - 1), next + 1).sort((a, b) => distance(a) - distance(b))[0];
}

/** A line's value at a time as a tooltip gives it, or null if it was not measured then. */
function readingAt(line, time) {
  const at = firstFrom(line.x, time);
  if (line.x[at] !== time) return null;
  const error = line.errors?.[at] ? ` ± ${written(line.errors[at])}` : "";
  const note = line.notes.find(([, places]) => places.includes(at))?.[0];
  const text = line.y[at] === null ? (note ?? "undefined") : written(line.y[at]) + error + (note ? ` (${note})` : "");
  return { value: line.y[at], text };
}

function swatch(line) {
  const mark = element("span", { className: "swatch" });
  const dotted = line.look.colour !== null && dashOf(line.look) !== "solid";
  mark.style.borderTopColor = colourOf(line.look);
  mark.style.borderTopStyle = line.role === "reference" ? "dashed" : dotted ? "dotted" : "solid";
  return mark;
}
