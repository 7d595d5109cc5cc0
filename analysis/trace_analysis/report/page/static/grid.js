// A panel as a grid over time: a row for each head, layer or label, coloured by its value.

const MOST_GRID_MARKS = 4000;

function colourScale(values, wantsLog) {
  const scale = scaleFor(values, wantsLog);
  const ends = extent(values).map((end) => (Number.isFinite(end) ? scale.to(end) : end));
  const range = ends[0] < ends[1] ? ends : padded(ends, 0);
  const { tickvals, ticktext } = plotlyAxis(scale, range, 5);
  const colorbar = { thickness: 8, xpad: 4, ypad: 0, outlinewidth: 0, x: 1, tickvals, ticktext };
  return { scale, settings: { colorscale: "Viridis", zmin: range[0], zmax: range[1], colorbar } };
}

/** Each column reaches halfway to its neighbours. */
function edgesOf(places) {
  if (places.length === 1) return axis.range;
  const middles = places.slice(1).map((place, i) => (place + places[i]) / 2);
  return [2 * places[0] - middles[0], ...middles, 2 * places.at(-1) - middles.at(-1)];
}

function rowAxis(names, height, { upward = false, most = 12 } = {}) {
  const stride = Math.ceil(names.length / (height / 13));
  const tickvals = names.map((_, row) => row).filter((row) => row % stride === 0);
  const range = [names.length - 0.5, -0.5];
  return {
    type: "linear", range: upward ? range.reverse() : range, showgrid: false, zeroline: false,
    tickvals, ticktext: tickvals.map((row) => literal(names[row], most)),
  };
}

const outline = (corners) => ({ type: "rect", line: { color: "#d55e00", width: 2 }, ...corners });

function crosses(cells) {
  const marker = { symbol: "x-thin", size: 4, line: { color: "#ffffff", width: 1 } };
  return { type: "scatter", mode: "markers", marker, x: cells.map(([x]) => x), y: cells.map(([, y]) => y) };
}

/** `rows` are lines. `pick` is told the name of one that is clicked, and `state.picked` is outlined. */
function gridKind(panel, rows, state, pick, { upward = false } = {}) {
  const names = rows.map((line) => line.name);
  const inner = Math.max(60, Math.min(22 * rows.length, Math.max(420, 2 * rows.length)));
  const rowAt = (y) => rows[Math.min(rows.length - 1, Math.max(0, Math.round(y)))];

  function plot(view) {
    const start = Math.max(0, firstFrom(panel.columns, axis.shown[0]) - 1);
    const times = panel.columns.slice(start, firstFrom(panel.columns, axis.shown[1]) + 1);
    const values = rows.map((line) => times.map((time) => {
      const at = firstFrom(line.x, time);
      return line.x[at] === time ? line.y[at] : null;
    }));
    const { scale, settings } = colourScale(values.flat(), panel.logY);
    const z = values.map((row) => row.map((value) => (value === null ? null : scale.to(value))));
    const flagged = rows.flatMap((line, row) => line.notes.flatMap(([, places]) => places)
      .filter((at) => line.y[at] !== null).map((at) => [axis.scale.to(line.x[at]), row]));
    const layout = { ...timeLayout(panel, view, { namesStages: false }), yaxis: rowAxis(names, inner, { upward }) };
    layout.xaxis.showgrid = false;
    for (const shape of layout.shapes.filter(({ name }) => name === "marked")) {
      Object.assign(shape, { fillcolor: "rgba(0,0,0,0)", line: { color: "#ffffff", width: 2, dash: "dash" } });
    }
    const picked = names.indexOf(state.picked);
    if (picked >= 0) layout.shapes.push(outline({ xref: "paper", x0: 0, x1: 1, y0: picked - 0.5, y1: picked + 0.5 }));
    const stride = Math.ceil(flagged.length / MOST_GRID_MARKS);
    const heatmap = { type: "heatmap", x: edgesOf(times.map(axis.scale.to)), y0: 0, dy: 1, z, ...settings };
    return { traces: [heatmap, crosses(flagged.filter((_, i) => i % stride === 0))], layout };
  }

  function describe(x, y) {
    const [time, line] = [nearestTime(panel.columns, x), rowAt(y)];
    const text = readingAt(line, time)?.text ?? "not measured";
    return { time, rows: [`${report.axis.unit} ${timeText(time)}`, `${line.name}: ${text}`] };
  }

  return { isTimed: true, height: inner + 42, margin: { l: 84, r: 58, t: 4, b: 38 }, plot, describe, pick: (_, y) => pick(rowAt(y).name) };
}

/** At a single checkpoint, heads are laid out by layer and by their number in it. */
function headsKind(rows, state, pick) {
  const cells = rows.map((line) => {
    const [, layer, head] = line.name.match(/L(\d+)H(\d+)/).map(Number);
    return { line, layer, head };
  });
  const count = (field) => 1 + extent(cells.map((cell) => cell[field]))[1];
  const named = (field, letter) => Array.from({ length: count(field) }, (_, i) => letter + i);
  const inner = Math.max(60, Math.min(22 * count("layer"), 420));
  const cellAt = (x, y) => cells.find(({ layer, head }) => head === Math.round(x) && layer === Math.round(y));

  function plot(view) {
    const z = named("layer", "").map(() => named("head", "").map(() => null));
    for (const { line, layer, head } of cells) z[layer][head] = line.y[0];
    const shapes = cells.filter(({ line }) => line.name === state.picked)
      .map(({ layer, head }) => outline({ x0: head - 0.5, x1: head + 0.5, y0: layer - 0.5, y1: layer + 0.5 }));
    const xaxis = { ...rowAxis(named("head", "H"), view.inner.width / 2.4, { upward: true }), tickangle: 0 };
    const flagged = cells.filter(({ line }) => line.notes.length).map(({ layer, head }) => [head, layer]);
    return {
      traces: [{ type: "heatmap", z, ...colourScale(z.flat(), false).settings }, crosses(flagged)],
      layout: { xaxis, yaxis: rowAxis(named("layer", "L"), inner), shapes },
    };
  }

  function describe(x, y) {
    const line = cellAt(x, y)?.line;
    return line && { rows: [`${line.name}: ${readingAt(line, line.x[0]).text}`] };
  }

  return {
    height: inner + 28, margin: { l: 36, r: 58, t: 4, b: 24 }, plot, describe,
    pick: (x, y) => cellAt(x, y) && pick(cellAt(x, y).line.name),
  };
}
