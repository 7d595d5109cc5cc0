// The kinds of `View`: lines over time, a grid over time, heads by layer, attention, and delays.

const HEAD = /^L(\d+)H(\d+)$/;
const MOST_BANDS = 16;
const MOST_IN_TIP = 10;
const MOST_GRID_MARKS = 4000;
const COLOUR_BAR = { ...NUMBERS, thickness: 8, xpad: 4, ypad: 0, outlinewidth: 0, x: 1 };

/** A line's value at a time, and that as a tooltip gives it; or null if it was not measured then. */
function readingAt(line, time) {
  const at = firstFrom(line.x, time);
  if (line.x[at] !== time) return null;
  const error = line.errors?.[at] ? ` ± ${written(line.errors[at])}` : "";
  const note = line.notes.find(([, places]) => places.includes(at))?.[0];
  const text = line.y[at] === null ? (note ?? "undefined") : written(line.y[at]) + error + (note ? ` (${note})` : "");
  return { value: line.y[at], text };
}

/** The indices of the values that are defined, but have a note. */
const flaggedOf = (line) => line.notes.flatMap(([, places]) => places).filter((at) => line.y[at] !== null);

function swatch(line) {
  const stroke = line.role === "reference" ? "dashed" : line.dash === "solid" ? "solid" : "dotted";
  return element("span", { className: "swatch", style: `border-top: 3px ${stroke} ${line.colour}` });
}

/** A Plotly shape over the panel's whole height, between two times. */
function across(from, to, look) {
  const type = from === to ? "line" : "rect";
  return { type, x0: axis.scale.data(from), x1: axis.scale.data(to), yref: "paper", y0: 0, y1: 1, ...look };
}

/** What every chart over time has: the stages, the occasions, the damaged checkpoints and the marked interval. */
function timeLayout(panel, width, { labelled = true, namesStages = false, mark }) {
  const upright = { textposition: "start", xanchor: "left", yanchor: "bottom", font: { size: 10, color: GREY } };
  const shapes = [
    ...panel.stages.map(([time, names]) => across(time, time, {
      line: { color: GREY, width: 1, dash: "dot" }, label: { ...upright, text: namesStages ? literal(names.join(", ")) : "" },
    })),
    ...panel.occasions.map(([time, cause]) => across(time, time, { name: cause, layer: "below", line: { color: report.occasions[cause][0], width: 1.5 } })),
    ...panel.gaps.map((time) => across(time, time, { line: { color: "rgba(213,94,0,0.3)", width: 5 } })),
  ];
  if (state.finding?.marked) shapes.push(across(...state.finding.marked, { name: "marked", ...mark }));
  const xaxis = { ...numberAxis(axis.scale, Math.max(4, width / 60)), range: [...axis.range], exponentformat: "none", tickangle: 0, showticklabels: labelled };
  if (labelled) xaxis.title = axisTitle(report.axis.unit + (axis.scale === LINEAR ? "" : " (log scale)"));
  if (hasOneTime()) xaxis.tickvals = [axis.whole[0]];
  return { xaxis, shapes };
}

// Lines over time.

/** The shown points of a line, with a break at each damaged checkpoint. */
function pointsOf(line, gaps) {
  const [[start, stop], flagged] = [shownOf(line.x), new Set(flaggedOf(line))];
  const points = line.x.slice(start, stop).map((x, i) => ({
    x, y: line.y[start + i], error: line.errors?.[start + i] ?? 0, flagged: flagged.has(start + i),
  }));
  const breaks = gaps.filter((x) => !line.x.includes(x)).map((x) => ({ x, y: null, isBreak: true }));
  return breaks.length ? [...points, ...breaks].sort((a, b) => a.x - b.x) : points;
}

/** The stretches of points between undefined ones. */
function stretches(points) {
  const found = [[]];
  for (const point of points) {
    if (point.y === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length);
}

const scatter = (points, scale, look) => ({
  type: "scatter", x: points.map(({ x }) => axis.scale.data(x)), y: points.map(({ y }) => scale.data(y)), ...look,
});

/** The line, its band, and a marker for each point that has no neighbour. */
function lineTraces({ line, points }, scale, { banded, faint, bold }) {
  const [color, isValue] = [line.colour, line.role === "value"];
  const on = { yaxis: line.onRight ? "y2" : "y", opacity: faint ? 0.25 : line.role === "seed" ? 0.6 : 1 };
  const stroke = { color, width: bold ? 3 : isValue ? 1.7 : 1, dash: line.role === "reference" ? "dash" : line.dash };
  const traces = [scatter(points, scale, { ...on, mode: "lines", line: stroke })];
  for (const stretch of stretches(points)) {
    const [upper, lower] = [1, -1].map((way) => stretch.map(({ x, y, error }) => ({ x, y: y + way * error })));
    if (stretch.length === 1) {
      const marker = isValue ? { color } : { symbol: "line-ew", size: 16, line: { color, width: 1 } };
      const [array, arrayminus] = [upper, lower].map(([{ y }]) => [Math.abs(scale.data(y) - scale.data(stretch[0].y))]);
      const error_y = { array, arrayminus, color, thickness: 1, visible: stretch[0].error > 0 };
      traces.push(scatter(stretch, scale, { ...on, mode: "markers", marker, error_y }));
    } else if (banded && line.errors) {
      const band = { mode: "none", fill: "toself", fillcolor: color, opacity: 0.16 * on.opacity };
      traces.unshift(scatter([...upper, ...lower.reverse()], scale, { ...on, ...band }));
    }
  }
  return traces;
}

/** As one trace, since there may be hundreds. */
function crowdTrace(drawn, scale) {
  const mode = drawn.some(({ points }) => points.length === 1) ? "lines+markers" : "lines";
  const joined = drawn.flatMap(({ points }) => [...points, { x: null, y: null }]);
  return scatter(joined, scale, { mode, opacity: 0.3, line: { color: GREY, width: 0.8 }, marker: { size: 4 } });
}

/** A cross on each flagged value, and for each undefined one a tick at the foot of a third axis. */
function markTraces(drawn, scale) {
  const look = (symbol, color, yaxis) => ({ mode: "markers", yaxis, marker: { symbol, size: 6, line: { color, width: 1 } } });
  const values = drawn.filter(({ line }) => line.role === "value");
  const flagged = (onRight) => values.filter(({ line }) => line.onRight === onRight).flatMap(({ points }) => points.filter((point) => point.flagged));
  const missing = new Set(values.flatMap(({ points }) => points.filter(({ y, isBreak }) => y === null && !isBreak).map(({ x }) => x)));
  return [
    scatter(flagged(false), scale, look("x-thin", "#000000", "y")),
    scatter(flagged(true), scale, look("x-thin", "#000000", "y2")),
    scatter([...missing].map((x) => ({ x, y: 0.02 })), LINEAR, look("line-ns", GREY, "y3")),
  ].filter(({ x }) => x.length);
}

/** They are cut to what is shown, so that their labels stay in view. */
function shadingShapes(panel, labelled) {
  const [first, last] = state.shown;
  return panel.shadings.filter(([from, to]) => to > first && from < last).map(([from, to, kind, text]) => across(Math.max(from, first), Math.min(to, last), {
    fillcolor: report.shadings[kind] + (kind === "phase" ? "38" : "66"), layer: "below",
    // White sets phases apart, but would hide a landmark that is a few steps of a long log.
    line: { width: 1, color: kind === "phase" ? "#ffffff" : report.shadings[kind] },
    label: { text: labelled ? text : "", textposition: "top center", font: { size: 13, weight: 700 } },
  }));
}

/**
 * `hidden()` gives the names that are switched off, and `stressed()` the one to bring out.
 * A strip is low, and only the last has the time axis. In a crossing each line fills its own axis.
 */
function linesKind(panel, hidden, stressed, { isStrip = false, isFirst = true, isLast = true, isCrossing = false, height = hasOneTime() ? 116 : 216 } = {}) {
  let scale = LINEAR;
  const shownLines = () => panel.lines.filter((line) => !hidden().includes(line.name) && !(line.of && hidden().includes(line.of)));
  const shownValues = () => shownLines().filter((line) => line.role === "value");

  function plot(width) {
    const drawn = shownLines().map((line) => ({ line, points: pointsOf(line, panel.gaps) }));
    const [values, every] = [shownValues(), drawn.flatMap(({ points }) => points.map(({ y }) => y))];
    // The axis stops at the panel's top, unless the reader has zoomed in on what lies above it.
    const isCut = panel.top !== null && extent(every)[0] < panel.top;
    const ys = isCut ? every.map((y) => y && Math.min(y, panel.top)) : every;
    scale = scaleFor(ys, panel.logY);
    const focused = values.find((line) => line.name === stressed());
    const isCrowd = ({ line }) => values.length > MOST_BANDS && line.colour === GREY && line !== focused && line.role !== "reference";
    const banded = values.filter((line) => line.colour !== GREY).length <= MOST_BANDS;
    const traces = drawn.filter((one) => !isCrowd(one)).flatMap((one) => lineTraces(one, scale, {
      banded: banded || one.line === focused, bold: one.line === focused,
      faint: focused && one.line !== focused && one.line.role !== "reference",
    }));
    const mark = { fillcolor: "rgba(106,63,181,0.1)", line: { color: "#6a3fb5", width: 1.5 } };
    const layout = {
      ...timeLayout(panel, width, { labelled: isLast, namesStages: !isStrip, mark }),
      yaxis: numberAxis(scale, Math.max(4, height / 30)),
      yaxis3: { overlaying: "y", range: [0, 1], visible: false },
    };
    // Plotly's own range would follow a band that nears 0 down for many decades, and would show a
    // constant 0.001 as 0, between -1 and 1.
    const [least, most] = extent(ys);
    if (scale !== LINEAR || isCut || least === most) layout.yaxis.range = padded([least, most].map(scale.place), 0.06);
    if (scale === LOG && height < 100) layout.yaxis.dtick = most < 20 * least ? "D2" : Math.ceil(Math.log10(most / least) / 4);
    if (isCrossing) {
      // A crossing is defined by each whole series' extremes, so a zoom must leave its axes alone.
      const [left, right] = panel.lines.map(({ y, colour }) => ({ ...layout.yaxis, range: padded(extent(y), 0.12), tickfont: { color: colour } }));
      Object.assign(layout, { yaxis: left, yaxis2: { ...right, overlaying: "y", side: "right", showgrid: false, tickmode: "auto" } });
    }
    layout.shapes.push(...shadingShapes(panel, isFirst));
    if (panel.crossing !== null) layout.shapes.push(across(panel.crossing, panel.crossing, { line: { width: 1, dash: "dash" } }));
    return { traces: [crowdTrace(drawn.filter(isCrowd), scale), ...traces, ...markTraces(drawn, scale)], layout };
  }

  function describe(x, y) {
    const lines = shownLines();
    if (!lines.length) return {};
    const time = nearestTime(lines.map((line) => nearestTime(line.x, x)).sort((a, b) => a - b), x);
    const distance = ({ value }) => (value === null ? Number.MAX_VALUE : Math.abs(scale.place(value) - y));
    const found = lines.map((line) => ({ line, ...readingAt(line, time) })).filter(({ text }) => text);
    const near = found.sort((a, b) => distance(a) - distance(b)).slice(0, MOST_IN_TIP);
    const nearest = found.length > 1 && !isCrossing && near[0];
    const rows = near.sort((a, b) => b.value - a.value).map((one) => element(
      "span", { className: one === nearest ? "nearest" : "" }, swatch(one.line), `${one.line.name || panel.yLabel}: ${one.text}`,
    ));
    if (found.length > near.length) rows.push(`and ${found.length - near.length} more, farther from the pointer`);
    const here = [
      ...panel.shadings.filter(([from, to]) => from <= time && time <= to).map(([, , kind, label]) => `${kind} ${label}`.trim()),
      ...panel.stages.filter(([at]) => at === time).flatMap(([, names]) => names.map((name) => `${name} complete`)),
    ];
    return { time, rows: [[when(time), ...here].join(" · "), ...rows] };
  }

  function readout(time) {
    const values = shownValues();
    const one = values.length === 1 ? values[0] : values.find((line) => line.name === stressed());
    return one && readingAt(one, time)?.text.replace(/ \(.*/, " †").replace(/^undefined.*/, "undefined");
  }

  const stops = {
    across: () => placesOf([...new Set(shownLines().flatMap((line) => line.x))].sort((a, b) => a - b)),
    down: (x) => shownLines().map((line) => line.y[line.x.indexOf(nearestTime(line.x, x))]).filter((y) => y !== null).map(scale.place).sort((a, b) => b - a),
  };
  return { isTimed: true, height, margin: { l: 54, r: isCrossing ? 48 : 14, t: 4, b: isLast ? 38 : 4 }, plot, describe, readout, ...stops };
}

// When things changed.

/** A row for each: a thin line over its change, a thick one over the interval, and a dot at half. */
function stretchesKind({ rows, stretches }, panel) {
  const height = Math.max(40, (rows.length > 12 ? 16 : 26) * rows.length);

  function traces({ row: y, times: [tenth, low, half, high, nineTenths], colour: color }) {
    const at = (times, look) => scatter(times.map((x) => ({ x, y })), LINEAR, look);
    return [
      at([tenth, nineTenths], { mode: "lines", line: { color, width: 1.5 } }),
      at([low, high], { mode: "lines", line: { color, width: 10 }, opacity: 0.45 }),
      at([half], { mode: "markers", marker: { color, size: 9 } }),
    ];
  }

  function plot(width, room) {
    const mark = { line: { color: "#6a3fb5", width: 1.5 } };
    const layout = { ...timeLayout(panel, width, { mark }), yaxis: namesAxis(rows, height, room) };
    layout.xaxis.showgrid = !panel.occasions.length;
    return { traces: stretches.flatMap(traces), layout };
  }

  const describe = (_, y) => ({ rows: stretches.filter(({ row }) => row === within(rows, Math.round(y))).map(({ text }) => text) });
  return { isTimed: true, height, margin: { l: 54, r: 14, t: 4, b: 38 }, names: rows, plot, describe, across: () => [axis.range[0]], down: indices(rows) };
}

// Grids of cells that are coloured by their values.

/** `flagged` are the cells that get a cross, as [x, y]. */
function cellTraces(values, flagged, { wantsLog = false, ...more } = {}) {
  const scale = scaleFor(values.flat(), wantsLog, { isColour: true });
  const z = values.map((row) => row.map(scale.data));
  const stride = Math.ceil(flagged.length / MOST_GRID_MARKS);
  const crosses = flagged.filter((_, i) => i % stride === 0);
  const marker = { symbol: "x-thin", size: 4, line: { color: "#ffffff", width: 1 } };
  return [
    { type: "heatmap", z, colorscale: "Viridis", colorbar: { ...COLOUR_BAR, ...scale.settings(6) }, ...more },
    { type: "scatter", mode: "markers", marker, x: crosses.map(([x]) => x), y: crosses.map(([, y]) => y) },
  ];
}

/** By number, since Plotly's axis of categories would merge two names that are cut to the same. */
function namesAxis(names, pixels, room, { upward = false } = {}) {
  const stride = Math.ceil(names.length / (pixels / 13));
  const tickvals = names.map((_, row) => row).filter((row) => row % stride === 0);
  const range = upward ? [-0.5, names.length - 0.5] : [names.length - 0.5, -0.5];
  return { range, showgrid: false, zeroline: false, tickvals, ticktext: tickvals.map((row) => fitted(names[row], room)) };
}

const indices = (list) => () => [...list.keys()];
const outline = (row, more) => ({ type: "rect", line: { color: "#d55e00", width: 2 }, y0: row - 0.5, y1: row + 0.5, ...more });

/** A row for each line. The one that is picked is outlined. */
function gridKind(panel, rows, { upward = false } = {}) {
  const names = rows.map((line) => line.name);
  const height = Math.max(60, Math.min(22 * rows.length, Math.max(420, 2 * rows.length)));
  const lineAt = (y) => rows[within(rows, Math.round(y))];

  function plot(width, room) {
    const { data, place, from } = axis.scale;
    const times = panel.columns.slice(...shownOf(panel.columns)).filter((time) => Number.isFinite(place(time)));
    const values = rows.map((line) => times.map((time) => {
      const at = firstFrom(line.x, time);
      return line.x[at] === time ? line.y[at] && Math.min(line.y[at], panel.top ?? Infinity) : null;
    }));
    const flagged = rows.flatMap((line, row) => flaggedOf(line).map((at) => [data(line.x[at]), row]));
    const mark = { line: { color: "#ffffff", width: 2, dash: "dash" } };
    const layout = { ...timeLayout(panel, width, { mark }), yaxis: namesAxis(names, height, room, { upward }) };
    layout.xaxis.showgrid = false;
    if (names.includes(state.picked)) layout.shapes.push(outline(names.indexOf(state.picked), { xref: "paper", x0: 0, x1: 1 }));
    const x = (times.length > 1 ? times : axis.range.map(from)).map(data); // the middles, or one column's edges
    return { traces: cellTraces(values, flagged, { wantsLog: panel.logY, x }), layout };
  }

  function describe(x, y) {
    const [time, line] = [nearestTime(panel.columns, x), lineAt(y)];
    return { time, rows: [when(time), `${line.name}: ${readingAt(line, time)?.text ?? "not measured"}`] };
  }

  const stops = { across: () => placesOf(panel.columns), down: () => (upward ? [...rows.keys()].reverse() : [...rows.keys()]) };
  return { isTimed: true, height, margin: { l: 54, r: 58, t: 4, b: 38 }, names, plot, describe, rowAt: (_, y) => lineAt(y).name, ...stops };
}

/** At a single checkpoint, heads are laid out by layer and by their number in it. */
function headsKind(rows) {
  const cells = rows.map((line) => {
    const [, layer, head] = line.name.match(HEAD).map(Number);
    return { line, layer, head };
  });
  const named = (letter, field) => Array.from({ length: 1 + extent(cells.map((cell) => cell[field]))[1] }, (_, i) => letter + i);
  const [layers, heads] = [named("L", "layer"), named("H", "head")];
  const height = Math.max(60, Math.min(22 * layers.length, 420));
  const lineAt = (x, y) => cells.find(({ layer, head }) => head === Math.round(x) && layer === Math.round(y))?.line;

  function plot(width) {
    const values = layers.map((_, layer) => heads.map((_, head) => lineAt(head, layer)?.y[0] ?? null));
    const flagged = cells.filter(({ line }) => line.notes.length).map(({ layer, head }) => [head, layer]);
    const shapes = cells.filter(({ line }) => line.name === state.picked).map(({ layer, head }) => outline(layer, { x0: head - 0.5, x1: head + 0.5 }));
    const xaxis = { ...namesAxis(heads, width / 2.4, Infinity, { upward: true }), tickangle: 0 };
    return { traces: cellTraces(values, flagged), layout: { xaxis, yaxis: namesAxis(layers, height, Infinity), shapes } };
  }

  function describe(x, y) {
    const line = lineAt(x, y);
    return line && { rows: [`${line.name}: ${readingAt(line, line.x[0]).text}`] };
  }

  return { height, margin: { l: 36, r: 58, t: 4, b: 24 }, plot, describe, rowAt: (x, y) => lineAt(x, y)?.name, across: indices(heads), down: indices(layers) };
}

/** Signed values by row and column, each written in its cell where there is room. */
function cellsKind({ rows, columns, colours }, { values, texts, reach }) {
  const height = Math.max(60, Math.min(26 * rows.length, 480));

  function plot(width, room) {
    const hasRoom = width / columns.length > 30 && height / rows.length > 13;
    const text = values.map((row) => row.map((value) => (hasRoom && value !== null ? value.toFixed(2).replace("-0.00", "0.00") : "")));
    const colorscale = colours.map((colour, i) => [i / 2, colour]);
    const look = { zmin: -reach, zmax: reach, colorscale, text, texttemplate: "%{text}", textfont: { size: 10, color: "#1c1c1c" } };
    const xaxis = { ...namesAxis(columns, width, 80, { upward: true }), tickangle: -90 };
    return { traces: cellTraces(values, [], look), layout: { xaxis, yaxis: namesAxis(rows, height, room) } };
  }

  function describe(x, y) {
    const text = texts[Math.round(y)]?.[Math.round(x)];
    return text ? { rows: [text] } : {};
  }

  return { height, margin: { l: 54, r: 58, t: 4, b: 88 }, names: rows, plot, describe, across: indices(columns), down: indices(rows) };
}

/** Where a head attends, at the checkpoint whose index `step()` gives. */
function attentionKind(head, step) {
  const { heads, examples } = report.patterns;
  const example = () => examples[state.attention.example];
  const height = Math.min(422, innerWidth - 58);
  const shares = () => example().percent[step()][heads.indexOf(head)].map((row) => row.map((percent) => percent && percent / 100));

  function plot(width) {
    const { tokens } = example();
    const colorscale = [[0, "#f7f9fb"], [0.15, "#a8cfe8"], [0.5, "#0072b2"], [1, "#06213a"]];
    const xaxis = { ...namesAxis(tokens, width, 76, { upward: true }), tickangle: -90, title: axisTitle("attends to") };
    const yaxis = { ...namesAxis(tokens, height, 76), title: axisTitle("attends from") };
    return { traces: cellTraces(shares(), [], { zmin: 0, zmax: 1, colorscale }), layout: { xaxis, yaxis } };
  }

  function describe(x, y) {
    const [{ tokens }, query, key] = [example(), Math.round(y), Math.round(x)];
    if (!(query in tokens && key in tokens)) return {};
    return { rows: [`from ${tokens[query]}`, `to ${tokens[key]}`, `share ${written(shares()[query][key])}`] };
  }

  const places = () => [...example().tokens.keys()];
  return { height, margin: { l: 100, r: 44, t: 4, b: 100 }, plot, describe, across: places, down: places };
}

// What forks did.

/** Each delay with its 95% interval: against the time of the fork, or sideways with a row for each. */
function delaysKind(figure, panel, hidden) {
  const inRows = figure.rows.length > 0;
  const [along, delays] = inRows ? ["y", "x"] : ["x", "y"];
  const shownLines = () => panel.lines.filter((line) => !hidden().includes(line.name));
  const height = inRows ? 24 * figure.rows.length : 220;

  function trace({ colour: color, dash, estimates }) {
    const reach = (end) => estimates.map((one) => Math.abs((one[end] ?? one.delay) - one.delay));
    const arrow = inRows ? "triangle-right-open" : "triangle-up-open";
    return {
      type: "scatter", mode: inRows ? "markers" : "lines+markers", line: { color, dash },
      [along]: estimates.map(({ at }) => at), [delays]: estimates.map(({ delay }) => delay),
      [`error_${delays}`]: { array: reach("high"), arrayminus: reach("low"), color, thickness: 1.2, width: 3 },
      marker: { color, opacity: 1, size: estimates.map(({ censored }) => (censored ? 12 : 7)), symbol: estimates.map(({ censored }) => (censored ? arrow : "circle")) },
    };
  }

  function plot(_, room) {
    const tolerance = {
      type: "line", [`${along}ref`]: "paper", [`${along}0`]: 0, [`${along}1`]: 1,
      [`${delays}0`]: panel.tolerance, [`${delays}1`]: panel.tolerance, line: { color: GREY, dash: "dash", width: 1 },
    };
    const titled = (text) => ({ ...numberAxis(LINEAR, 6), exponentformat: "none", title: axisTitle(text) });
    const layout = {
      [`${delays}axis`]: { ...titled(figure.valueLabel || `delay in ${report.axis.unit}s`), autorangeoptions: { include: [0, 1.1 * panel.tolerance] } },
      [`${along}axis`]: inRows ? namesAxis(figure.rows, height, room, { upward: true }) : titled(figure.atLabel),
      shapes: [tolerance],
    };
    return { traces: shownLines().map(trace), layout };
  }

  function describe(x, y) {
    const every = shownLines().flatMap((line) => line.estimates.map((one) => ({ line, ...one })));
    if (!every.length) return {};
    const distance = ({ at }) => Math.abs(at - (inRows ? y : x));
    const { at } = every.reduce((best, one) => (distance(one) < distance(best) ? one : best));
    const rows = every.filter((one) => one.at === at).map(({ line, text }) => element("span", {}, swatch(line), `${line.name}: ${text}`));
    return { rows: [inRows ? figure.rows[at] : `${figure.atLabel}: ${timeText(at)}`, ...rows] };
  }

  const ats = () => [...new Set(shownLines().flatMap((line) => line.estimates.map(({ at }) => at)))].sort((a, b) => a - b);
  const stops = inRows ? { across: () => [0], down: () => ats().reverse() } : { across: ats, down: () => [0] };
  return { height, margin: { l: 54, r: 14, t: 4, b: 40 }, names: figure.rows, plot, describe, ...stops };
}
