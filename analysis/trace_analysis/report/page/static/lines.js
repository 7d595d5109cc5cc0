// A panel of lines over time.

const MOST_BANDS = 16;
const MOST_IN_TIP = 10;
const SHADINGS = {
  phase: "#E69F00", "transition up": "#E69F00", "transition down": "#56B4E9",
  peak: "#D55E00", trough: "#0072B2", onset: "#009E73", spike: "#CC79A7",
};

/** The points of a line within the shown times, and one beyond on each side. */
function pointsOf(line, gaps) {
  const start = Math.max(0, firstFrom(line.x, axis.shown[0]) - 1);
  const stop = firstFrom(line.x, axis.shown[1]) + 1;
  const flagged = new Set(line.notes.flatMap(([, places]) => places));
  const points = line.x.slice(start, stop).map((x, i) => ({
    x, y: line.y[start + i], error: line.errors?.[start + i] ?? 0, noted: flagged.has(start + i), measured: true,
  }));
  const breaks = gaps.filter((x) => !line.x.includes(x)).map((x) => ({ x, y: null }));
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

function lineTraces(line, points, scale, { banded, faint, bold }) {
  const [time, color] = [axis.scale, colourOf(line.look)];
  const on = { type: "scatter", yaxis: line.onRight ? "y2" : "y", opacity: faint ? 0.25 : 1 };
  const xs = (some) => some.map((point) => time.to(point.x));
  const ys = (some, errors = 0) => some.map(({ y, error }) => (y === null ? null : scale.to(y + errors * error)));
  const isValue = line.role === "value";
  const traces = [{
    ...on, mode: "lines", x: xs(points), y: ys(points),
    line: { color, width: bold ? 3 : isValue ? 1.7 : 1, dash: line.role === "reference" ? "dash" : dashOf(line.look) },
  }];
  for (const stretch of stretches(points)) {
    const back = [...stretch].reverse();
    if (stretch.length === 1) {
      const reach = (errors) => [Math.abs(ys(stretch, errors)[0] - ys(stretch)[0])];
      const error_y = { array: reach(1), arrayminus: reach(-1), color, thickness: 1, visible: stretch[0].error > 0 };
      const marker = isValue ? { color } : { symbol: "line-ew", size: 16, line: { color, width: 1 } };
      traces.push({ ...on, mode: "markers", x: xs(stretch), y: ys(stretch), marker, error_y });
    } else if (banded && line.errors) {
      traces.unshift({
        ...on, mode: "none", fill: "toself", fillcolor: color, opacity: 0.16 * on.opacity,
        x: [...xs(stretch), ...xs(back)], y: [...ys(stretch, 1), ...ys(back, -1)],
      });
    }
  }
  return traces;
}

/** As one trace, since there may be hundreds. */
function greyTrace(drawn, scale) {
  const points = drawn.flatMap(({ points }) => [...points, { x: 0, y: null }]);
  return {
    type: "scatter", mode: drawn.some(({ points }) => points.length === 1) ? "lines+markers" : "lines",
    opacity: 0.3, line: { color: GREY, width: 0.8 }, marker: { size: 4 },
    x: points.map(({ x }) => axis.scale.to(x)), y: points.map(({ y }) => (y === null ? null : scale.to(y))),
  };
}

/** A cross on each flagged value, and a tick at the foot for each undefined one. */
function markTraces(drawn, scale, foot) {
  const trace = (points, y, symbol, color, yaxis) => ({
    type: "scatter", mode: "markers", yaxis, x: points.map(({ x }) => axis.scale.to(x)), y: points.map(y),
    marker: { symbol, size: 6, line: { color, width: 1 } },
  });
  const values = drawn.filter(({ line }) => line.role === "value");
  const flagged = (onRight) => values.filter(({ line }) => line.onRight === onRight)
    .flatMap(({ points }) => points.filter((point) => point.noted && point.y !== null));
  const missing = values.flatMap(({ points }) => points.filter((point) => point.measured && point.y === null));
  return [
    trace(flagged(false), ({ y }) => scale.to(y), "x-thin", "#000000", "y"),
    trace(flagged(true), ({ y }) => scale.to(y), "x-thin", "#000000", "y2"),
    trace([...new Map(missing.map((point) => [point.x, point])).values()], () => foot, "line-ns", GREY, "y"),
  ].filter(({ x }) => x.length);
}

function shadingLayout(panel, isFirst) {
  const shapes = panel.shadings.map(([from, to, kind]) => across(from, to, {
    fillcolor: SHADINGS[kind], opacity: kind === "phase" ? 0.22 : 0.4, layer: "below", line: { width: 1, color: "#ffffff" },
  }));
  if (panel.crossing !== null) shapes.push(across(panel.crossing, panel.crossing, { line: { width: 1, dash: "dash" } }));
  const labelled = panel.shadings.filter(([from, to, , label]) => isFirst && label && to > axis.shown[0] && from < axis.shown[1]);
  const annotations = labelled.map(([from, to, , text]) => ({
    x: (axis.scale.to(Math.max(from, axis.shown[0])) + axis.scale.to(Math.min(to, axis.shown[1]))) / 2,
    yref: "paper", y: 1, yanchor: "top", text: literal(text), showarrow: false, font: { size: 13, weight: 700 },
  }));
  return { shapes, annotations };
}

/**
 * `state` is the figure's: the names that are `hidden`, and the line that a finding has `focused`.
 * A strip is low, and only the last has the time axis. In a crossing each line fills its own axis.
 */
function linesKind(panel, state, { isStrip = false, isFirst = true, isLast = true, isCrossing = false, height = hasOneTime() ? 120 : 220 } = {}) {
  let scale = LINEAR;
  const shownLines = () => panel.lines.filter((line) => !state.hidden.has(line.name) && !state.hidden.has(line.of));
  const foot = isLast ? 38 : 4;

  function rangeOf(drawn, banded) {
    // A crossing is defined by each whole series' extremes, so a zoom must leave its axes alone.
    if (isCrossing) return padded(extent(drawn.flatMap(({ line }) => line.y)), 0.12);
    const reach = banded && !scale.isLog ? 1 : 0;
    const points = drawn.flatMap(({ points }) => points.filter(({ y }) => y !== null));
    const inside = points.filter(({ x }) => x >= axis.shown[0] && x <= axis.shown[1]);
    const ends = (inside.length > drawn.length ? inside : points).flatMap(({ y, error }) => [y - reach * error, y + reach * error]);
    return padded(extent(ends).map((end) => (Number.isFinite(end) ? scale.to(end) : end)), 0.06);
  }

  function plot(view) {
    const drawn = shownLines().map((line) => ({ line, points: pointsOf(line, panel.gaps) }));
    scale = scaleFor(drawn.flatMap(({ points }) => points.map(({ y }) => y)), panel.logY);
    const values = drawn.map(({ line }) => line).filter((line) => line.role === "value");
    const focused = values.length > 1 && values.find((line) => line.name === state.focused);
    const isCrowd = ({ line }) => values.length > MOST_BANDS && isGrey(line.look) && line !== focused && line.role !== "reference";
    const banded = values.filter((line) => line.look.shade !== null || !isGrey(line.look)).length <= MOST_BANDS;
    const traces = drawn.filter((one) => !isCrowd(one)).flatMap(({ line, points }) => lineTraces(line, points, scale, {
      banded: banded || line === focused, bold: line === focused,
      faint: line.role === "seed" || (focused && line !== focused && line.role === "value"),
    }));
    const side = (onRight, more) => {
      const own = drawn.filter(({ line }) => line.onRight === onRight);
      const tickfont = isCrossing && own.length ? { color: colourOf(own[0].line.look) } : {};
      return plotlyAxis(scale, rangeOf(own, banded), Math.max(2.5, view.inner.height / 36), { tickfont, ...more });
    };
    const layout = { ...timeLayout(panel, view, { labelled: isLast, namesStages: !isStrip }), yaxis: side(false) };
    if (isCrossing) layout.yaxis2 = side(true, { overlaying: "y", side: "right", showgrid: false });
    const shaded = shadingLayout(panel, isFirst);
    layout.shapes.push(...shaded.shapes);
    layout.annotations.push(...shaded.annotations);
    const [bottom, top] = layout.yaxis.range;
    const marks = markTraces(drawn, scale, bottom + 0.02 * (top - bottom));
    return { traces: [greyTrace(drawn.filter(isCrowd), scale), ...traces, ...marks], layout };
  }

  function describe(x, y) {
    const lines = shownLines().filter((line) => line.role !== "seed");
    const times = [...new Set(lines.map((line) => nearestTime(line.x, x)))].sort((a, b) => a - b);
    if (!times.length) return null;
    const time = nearestTime(times, x);
    const distance = ({ value }) => (value === null ? Number.MAX_VALUE : Math.abs(scale.to(value) - y));
    const found = lines.map((line) => ({ line, ...readingAt(line, time) })).filter(({ text }) => text);
    const near = found.sort((a, b) => distance(a) - distance(b)).slice(0, MOST_IN_TIP);
    const nearest = found.length > 1 && !isCrossing && near[0];
    const rows = near.sort((a, b) => b.value - a.value).map((one) => element(
      "span", { className: one === nearest ? "nearest" : "" }, swatch(one.line), `${one.line.name || panel.yLabel}: ${one.text}`,
    ));
    const here = [
      ...panel.shadings.filter(([from, to]) => from <= time && time <= to).map(([, , kind, label]) => `${kind} ${label}`.trim()),
      ...panel.stages.filter(([, at]) => at === time).map(([name]) => `${name} complete`),
    ];
    const more = found.length > near.length ? [`and ${found.length - near.length} more, farther from the pointer`] : [];
    return { time, rows: [[`${report.axis.unit} ${timeText(time)}`, ...here].join(" · "), ...rows, ...more] };
  }

  function readout(time) {
    const values = shownLines().filter((line) => line.role === "value");
    const one = values.length === 1 ? values[0] : values.find((line) => line.name === state.focused);
    return one && readingAt(one, time)?.text.replace(/ \(.*/, " †").replace(/^undefined.*/, "undefined");
  }

  return { isTimed: true, height: height + foot, margin: { l: 54, r: isCrossing ? 48 : 14, t: 4, b: foot }, plot, describe, readout };
}
