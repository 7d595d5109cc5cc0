// Scales, colours and numbers as text. The files of this folder are joined into one module.

/** Filled by main.js with what payload.py wrote. */
const report = {};

const GREY = "#777777";
const SHADES = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [200, 224, 32]];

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

function written(value, digits = 15) {
  if (value === null || value === undefined) return "undefined";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  if (size && (size < 1e-4 || size >= 1e9)) return rounded.toExponential();
  return rounded.toLocaleString("en-US", { maximumFractionDigits: 20 });
}

const timeText = (time) => written(time, Number.isInteger(time) ? 15 : 6);

function colourOf(look) {
  if (look.shade !== null) {
    const place = look.shade * (SHADES.length - 1);
    const low = Math.min(Math.floor(place), SHADES.length - 2);
    const mixed = SHADES[low].map((part, i) => part + (place - low) * (SHADES[low + 1][i] - part));
    return `rgb(${mixed.map(Math.round).join(",")})`;
  }
  return look.colour === null ? GREY : report.colours[look.colour % report.colours.length];
}

const isGrey = (look) => look.colour === null && look.shade === null;
const dashOf = (look) => ["solid", "dot", "dashdot"][Math.floor(look.colour / report.colours.length) % 3];

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value !== null && value < low) low = value;
    if (value !== null && value > high) high = value;
  }
  return [low, high];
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

function evenTicks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((times) => times * power >= rough);
  const first = Math.ceil(low / gap);
  const length = Math.max(0, Math.floor(high / gap + 1e-9) - first + 1);
  return Array.from({ length }, (_, i) => Number(((first + i) * gap).toPrecision(14)));
}

// A scale takes a value to its place on a linear axis and back, and says where its ticks are.
const LINEAR = { to: (value) => value, from: (place) => place, ticks: evenTicks };

/** Logarithmic beyond `knee` on either side of 0, and linear between, so that 0 has a place. */
function logarithmic(knee) {
  const to = (value) => {
    const size = Math.abs(value) / knee;
    return Math.sign(value) * (size < 1 ? size / 2 : 0.5 + Math.log10(size));
  };
  const from = (place) => {
    const size = Math.abs(place);
    return Math.sign(place) * knee * (size < 0.5 ? 2 * size : 10 ** (size - 0.5));
  };
  const ticks = (low, high, count) => {
    const decades = to(high) - to(low);
    if (decades < 0.8) return evenTicks(low, high, count);
    const multiples = 3 * decades <= count + 1 ? [1, 2, 5] : 2 * decades <= count + 1 ? [1, 3] : [1];
    const found = [0];
    const stride = Math.ceil(decades / (count + 1));
    for (let power = knee; power <= Math.max(high, -low); power *= 10 ** stride) {
      for (const times of multiples) found.push(times * power, -times * power);
    }
    return found.filter((tick) => tick >= low && tick <= high);
  };
  return { to, from, ticks, isLog: true };
}

/** Logarithmic if that is wanted and the values span enough. */
function scaleFor(values, wantsLog) {
  const [least, most] = extent(values.filter((value) => value > 0));
  if (!wantsLog || !(most > 8 * least)) return LINEAR;
  return logarithmic(10 ** Math.floor(Math.log10(Math.max(least, 1e-12 * most))));
}

function padded([low, high], share) {
  if (low > high) return [0, 1];
  const room = share * (high - low) || 0.05 * Math.abs(high) || 1;
  return [low - room, high + room];
}

/** Plotly's settings for an axis over a range of places. */
function plotlyAxis(scale, range, count, more = {}) {
  // One tick alone says nothing of the scale.
  const tries = [1, 1.5, 2.5].map((times) => scale.ticks(...range.map(scale.from), times * count));
  const ticks = tries.find((found) => found.length > 1) ?? tries[2];
  return {
    type: "linear", range, gridcolor: "#eeeeee", zeroline: false,
    tickvals: ticks.map(scale.to), ticktext: ticks.map((tick) => written(tick, 12)), ...more,
  };
}

/** The one time axis of all the charts, and the interval that a finding has marked on it. */
const axis = {
  log: false, whole: [0, 1], shown: [0, 1], marked: null,
  get scale() { return this.log ? logarithmic(report.axis.knee) : LINEAR; },
  get range() { return padded(this.shown.map(this.scale.to), 0.015); },
};

const hasOneTime = () => axis.whole[0] === axis.whole[1];
