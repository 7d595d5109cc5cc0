// A view is one panel on the page. It is drawn when it nears the screen, and again when what it
// shows has changed. Plotly draws it, and chooses its ticks and the range of its values.
//
// Plotly is not given the pointer, because a reader would lose by it. Its drag to zoom takes every
// touch, so a phone could not scroll past a chart. Its tooltip is cut off by a low panel, and lists
// either one line or all of several hundred. Its cursor does not span separate plots.

const GREY = "#777777";
const FONT = { family: "system-ui, sans-serif", size: 11, color: "#444444" };
// How many stops each key moves.
const ACROSS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const DOWN = { ArrowUp: -1, ArrowDown: 1 };

const within = (list, index) => Math.min(list.length - 1, Math.max(0, index));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // a string becomes a text node, never markup
  return made;
}

/** Plotly reads a little HTML in its labels. */
function literal(text, most = 28) {
  const letters = [...text];
  const cut = letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : text;
  return cut.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${FONT.size}px ${FONT.family}` });
const pixelsOf = (text) => ruler.measureText(text).width;

/** A name that is too long for its room loses its middle, since like names differ at an end. */
function fitted(name, room) {
  const letters = [...name];
  let text = name;
  for (let kept = Math.min(letters.length - 1, Math.floor(room / 3)); pixelsOf(text) > room && kept > 1; kept--) {
    text = `${letters.slice(0, Math.ceil(kept / 2)).join("")}…${letters.slice(-Math.floor(kept / 2)).join("")}`;
  }
  return literal(text, Infinity);
}

function written(value, digits = 15) {
  if (value === null) return "undefined";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  if (size && (size < 1e-4 || size >= 1e9)) return rounded.toExponential();
  return rounded.toLocaleString("en-US", { maximumFractionDigits: 20 });
}

const timeText = (time) => written(time, Number.isInteger(time) ? 15 : 6);
const when = (time) => `${report.axis.unit} ${timeText(time)}`;

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value !== null && value < low) low = value;
    if (value !== null && value > high) high = value;
  }
  return [low, high];
}

function padded([low, high], share) {
  const room = share * (high - low) || 0.05 * Math.abs(high) || 1;
  return [low - room, high + room];
}

/** The index of the first of some sorted numbers that is not below `value`. */
function firstFrom(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A scale says what Plotly is given for a value (`data`), where along the axis that lies (`place`,
// and `from` for the way back), and the axis's `settings` for about so many ticks.
const same = (value) => value;
const LINEAR = { data: same, place: same, from: same, settings: (nticks) => ({ type: "linear", nticks }) };
const LOG = {
  data: same, place: Math.log10, from: (place) => 10 ** place,
  settings: () => ({ type: "log", nticks: 4, minorloglabels: "complete" }), // more would label every digit
};

/**
 * Logarithmic beyond `knee` on either side of 0, and linear between. Plotly has no such axis, and
 * its logarithmic one would drop step 0, which every later step is judged by, and negative values.
 */
function symlog(knee, [low, high]) {
  const place = (value) => {
    const size = Math.abs(value) / knee;
    return value && Math.sign(value) * (size < 1 ? size / 2 : 0.5 + Math.log10(size));
  };
  const from = (at) => Math.sign(at) * knee * (Math.abs(at) < 0.5 ? 2 * Math.abs(at) : 10 ** (Math.abs(at) - 0.5));
  const settings = (count) => {
    const perDecade = (count + 1) / (place(high) - place(low));
    const multiples = perDecade >= 3 ? [1, 2, 5] : perDecade >= 2 ? [1, 3] : [1];
    const ticks = [0];
    for (let power = knee; power <= Math.max(high, -low); power *= 10 ** Math.ceil(1 / perDecade)) {
      for (const times of multiples) ticks.push(times * power, -times * power);
    }
    return { tickvals: ticks.map(place), ticktext: ticks.map((tick) => written(tick, 12)) };
  };
  return { data: place, place, from, settings };
}

/** Logarithmic if that is wanted and the values span enough. Plotly has no `LOG` for colours. */
function scaleFor(values, wantsLog, { isColour = false } = {}) {
  const [least, most] = extent(values.filter((value) => value > 0));
  if (!wantsLog || !(most > 8 * least)) return LINEAR;
  const [knee, ends] = [10 ** Math.floor(Math.log10(Math.max(least, 1e-12 * most))), extent(values)];
  return ends[0] >= knee && !isColour ? LOG : symlog(knee, ends);
}

const NUMBERS = { separatethousands: true, exponentformat: "e", minexponent: 4 };
const numberAxis = (scale, ticks) => ({ ...NUMBERS, gridcolor: "#eeeeee", zeroline: false, ...scale.settings(Math.round(ticks)) });
const axisTitle = (text) => ({ text: literal(text, 64), standoff: 4, font: { size: 11 } });

/** The one time axis of all the charts: its `whole` span, and what follows from the state. */
const axis = { whole: [0, 1], scale: LINEAR, range: [0, 1] };
const hasOneTime = () => axis.whole[0] === axis.whole[1];

function fitAxis() {
  const [{ log, shown }, { knee }] = [state, report.axis];
  if (log && shown[0] >= knee) axis.scale = LOG;
  else axis.scale = log && shown[1] > 2 * knee ? symlog(knee, shown) : LINEAR;
  axis.range = padded(shown.map(axis.scale.place), 0.015);
}

/** For `slice`: those of some sorted times that are shown, and one beyond on each side. */
const shownOf = (times) => [Math.max(0, firstFrom(times, state.shown[0]) - 1), firstFrom(times, state.shown[1]) + 1];

/** The places on the time axis of those of some sorted times that are shown. */
const placesOf = (times) => times.filter((time) => state.shown[0] <= time && time <= state.shown[1]).map(axis.scale.place);

/** Of some sorted times, the one that lies nearest to a place on the time axis. */
function nearestTime(times, place) {
  const next = firstFrom(times, axis.scale.from(place));
  const distance = (time) => Math.abs(axis.scale.place(time) - place);
  return times.slice(Math.max(0, next - 1), next + 1).sort((a, b) => distance(a) - distance(b))[0];
}

const viewOf = new WeakMap();
const nearScreen = new Set();
let edition = 0; // counts the changes that every view must follow

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    nearScreen[isIntersecting ? "add" : "delete"](viewOf.get(target));
  }
  drawSoon();
}, { rootMargin: "200px" });

function redraw() {
  edition += 1;
  drawSoon();
}

/** One view at a time, so that the page answers meanwhile. */
async function drawSoon() {
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = "true";
  try {
    for (let stale; (stale = [...nearScreen].find((view) => view.edition !== edition));) {
      await stale.draw();
      await new Promise((resume) => setTimeout(resume));
    }
  } finally {
    document.body.ariaBusy = "false";
  }
}

/** `rows` are nodes or strings. A `time` moves the cursor of every view. */
function showTip(event, { rows = [], time = null } = {}) {
  for (const view of nearScreen) view.showCursor(time);
  const tip = document.getElementById("tip");
  tip.hidden = !rows.length;
  if (tip.hidden) return;
  tip.replaceChildren(...rows.map((row) => element("div", {}, row)));
  const { width, height } = tip.getBoundingClientRect();
  const room = document.documentElement.clientWidth;
  const left = event.clientX + 16 + width < room ? event.clientX + 16 : event.clientX - 16 - width;
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(event.clientY + 16, innerHeight - height - 4))}px`;
}

/** A finger leaves at the end of every tap, and its tooltip must stay. */
const hideTip = (event) => event.pointerType === "touch" || showTip(event);

class View {
  /**
   * `kind` says what is drawn. It has `height`, `margin`, `isTimed` and `plot(width, room)`, which
   * gives Plotly's traces and layout. The left margin grows to give `room` to any `names` of rows.
   * `describe(x, y)` gives the tooltip at a place on the axes. The keys go through the places that
   * `across()` and then `down(x)` list. It may have `rowAt(x, y)`, the name that a click picks, and
   * `readout(time)` for the value under the shared cursor.
   */
  constructor(title, kind, heading = title) {
    this.kind = kind;
    this.plot = element("div", { className: "plot" });
    this.cursor = element("div", { className: "cursor", hidden: true });
    this.brush = element("div", { className: "brush", hidden: true });
    this.output = element("output");
    this.frame = element("div", { className: "frame", role: "application", ariaLabel: `${title}. The arrow keys read its values.`, tabIndex: 0 }, this.plot, this.cursor, this.brush);
    this.frame.style.height = `${kind.margin.t + kind.height + kind.margin.b}px`;
    const header = element("header", {}, element("span", {}, heading), this.output);
    this.node = element("div", { className: kind.rowAt ? "view picks" : "view" }, header, this.frame);
    this.frame.onpointermove = (event) => this.moved(event);
    this.frame.onpointerdown = (event) => this.pressed(event);
    this.frame.onpointerup = (event) => this.released(event);
    this.frame.onpointercancel = () => this.endDrag();
    this.frame.onpointerleave = this.frame.onblur = hideTip;
    this.frame.onkeydown = (event) => this.keyed(event);
    this.frame.ondblclick = () => kind.isTimed && update({ shown: axis.whole });
    viewOf.set(this.node, this);
    watcher.observe(this.node);
  }

  remove() {
    watcher.unobserve(this.node);
    nearScreen.delete(this);
    Plotly.purge(this.plot);
    this.node.remove();
  }

  get margin() {
    const { margin, names = [] } = this.kind;
    this.widest ??= extent(names.map(pixelsOf))[1];
    return { ...margin, l: Math.max(margin.l, Math.min(Math.ceil(this.widest) + 12, 0.4 * this.frame.clientWidth)) };
  }

  /** Between the margins, as `kind.height` is. */
  get width() {
    return this.frame.clientWidth - this.margin.l - this.margin.r;
  }

  async draw() {
    this.edition = edition;
    if (this.width < 10) return;
    const { traces, layout } = this.kind.plot(this.width, this.margin.l - 10);
    await Plotly.react(this.plot, traces, {
      width: this.frame.clientWidth, height: this.frame.clientHeight, showlegend: false,
      margin: { ...this.margin, autoexpand: false },
      font: { ...FONT }, ...layout,
    }, { staticPlot: true });
  }

  /** Where an event is, as places on the two axes. The plot takes no events, so it is the frame's. */
  placeOf({ offsetX, offsetY }) {
    const [[left, right], [bottom, top]] = [this.plot.layout.xaxis.range, this.plot.layout.yaxis.range];
    const across = Math.min(1, Math.max(0, (offsetX - this.margin.l) / this.width));
    const down = (offsetY - this.margin.t) / this.kind.height;
    return [left + across * (right - left), top + down * (bottom - top)];
  }

  showCursor(time) {
    if (!this.kind.isTimed) return;
    const [left, right] = axis.range;
    const across = (axis.scale.place(time) - left) / (right - left);
    this.cursor.hidden = time === null || across < 0 || across > 1;
    this.cursor.style.left = `${this.margin.l + across * this.width}px`;
    this.output.textContent = time === null ? "" : (this.kind.readout?.(time) ?? "");
  }

  moved(event) {
    if (!this.plot.layout) return;
    showTip(event, this.kind.describe(...this.placeOf(event)));
    if (this.start && this.kind.isTimed) {
      const [from, to] = extent([this.start.offsetX, event.offsetX]);
      this.brush.hidden = to - from < 8;
      Object.assign(this.brush.style, { left: `${from}px`, width: `${to - from}px` });
    }
  }

  pressed(event) {
    if (event.button || !this.plot.layout) return;
    this.start = { offsetX: event.offsetX, offsetY: event.offsetY };
    this.frame.setPointerCapture(event.pointerId);
    this.moved(event);
  }

  released(event) {
    if (this.start && !this.brush.hidden) {
      const shown = extent([this.start, event].map((end) => axis.scale.from(this.placeOf(end)[0])));
      if (shown[0] < shown[1]) update({ shown });
      showTip(event);
    } else if (this.start) {
      this.pickAt(...this.placeOf(event));
    }
    this.endDrag();
  }

  pickAt(x, y) {
    const row = this.kind.rowAt?.(x, y);
    if (row === undefined) return;
    pick(row);
    if (state.picked !== null) this.node.closest("figure").querySelector(".detail h4")?.scrollIntoView({ block: "nearest" });
  }

  /** The first key shows the first stop. Enter does what a click there would. */
  keyed(event) {
    const { key } = event;
    if (!(this.plot.layout && (key in ACROSS || key in DOWN || key === "Enter"))) return;
    event.preventDefault();
    const [column, row] = this.stop ?? [-1, key in DOWN ? -1 : 0];
    const xs = this.kind.across();
    if (!xs.length) return;
    const across = within(xs, column + (ACROSS[key] ?? 0));
    const ys = this.kind.down(xs[across]);
    this.stop = [across, within(ys, row + (DOWN[key] ?? 0))];
    const [x, y] = [xs[across], ys[this.stop[1]] ?? 0];
    const [[left, right], [bottom, top]] = [this.plot.layout.xaxis.range, this.plot.layout.yaxis.range];
    const [box, down] = [this.frame.getBoundingClientRect(), Math.min(1, Math.max(0, (y - top) / (bottom - top)))];
    const clientX = box.left + this.margin.l + (this.width * (x - left)) / (right - left);
    showTip({ clientX, clientY: box.top + this.kind.height * down }, this.kind.describe(x, y));
    if (key === "Enter") this.pickAt(x, y);
  }

  endDrag() {
    this.start = null;
    this.brush.hidden = true;
  }
}
