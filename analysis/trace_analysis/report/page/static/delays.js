// What freezing did: each delay with its 95% interval.

function delayText({ delay, low, high, censored, verdict }) {
  const interval = low === null ? "" : `, 95% interval ${written(low, 3)} ${high === null ? "or more" : `to ${written(high, 3)}`}`;
  return `${censored ? "at least " : ""}${written(delay, 3)} ${report.axis.unit}s${interval}${verdict && ` (${verdict})`}`;
}

/** Against the time of freezing, or sideways where the figure has a row for each part. */
function delaysKind(figure, panel, state) {
  const inRows = figure.rows.length > 0;
  const [along, delays] = inRows ? ["y", "x"] : ["x", "y"];
  const shownLines = () => panel.lines.filter((line) => !state.hidden.has(line.name));
  const inner = inRows ? 24 * figure.rows.length : 220;

  function trace({ look, estimates }) {
    const color = colourOf(look);
    const reach = (end) => estimates.map((one) => Math.abs((one[end] ?? one.delay) - one.delay));
    const arrow = inRows ? "triangle-right-open" : "triangle-up-open";
    return {
      type: "scatter", mode: inRows ? "markers" : "lines+markers", line: { color, dash: dashOf(look) },
      [along]: estimates.map(({ at }) => at), [delays]: estimates.map(({ delay }) => delay),
      [`error_${delays}`]: { array: reach("high"), arrayminus: reach("low"), color, thickness: 1.2, width: 3 },
      marker: { color, size: estimates.map(({ censored }) => (censored ? 12 : 7)), symbol: estimates.map(({ censored }) => (censored ? arrow : "circle")) },
    };
  }

  function plot(view) {
    const every = shownLines().flatMap((line) => line.estimates);
    const sizes = padded(extent([0, panel.tolerance, ...every.flatMap((one) => [one.delay, one.low, one.high])]), 0.08);
    const titled = (text) => ({ title: { text: literal(text, 64), standoff: 4, font: { size: 11 } } });
    const tolerance = {
      type: "line", [`${along}ref`]: "paper", [`${along}0`]: 0, [`${along}1`]: 1,
      [`${delays}0`]: panel.tolerance, [`${delays}1`]: panel.tolerance, line: { color: GREY, dash: "dash", width: 1 },
    };
    const layout = {
      [`${delays}axis`]: plotlyAxis(LINEAR, sizes, inRows ? Math.max(2, view.inner.width / 60) : 6, titled(`delay in ${report.axis.unit}s`)),
      [`${along}axis`]: inRows
        ? rowAxis(figure.rows, inner, { upward: true, most: 30 })
        : plotlyAxis(LINEAR, padded(extent(every.map(({ at }) => at)), 0.08), 5, titled(figure.atLabel)),
      shapes: [tolerance],
    };
    return { traces: shownLines().map(trace), layout };
  }

  function describe(x, y) {
    const every = shownLines().flatMap((line) => line.estimates.map((one) => ({ line, one })));
    const distance = ({ one }) => Math.abs(one.at - (inRows ? y : x));
    const at = [...every].sort((a, b) => distance(a) - distance(b))[0]?.one.at;
    if (at === undefined) return null;
    const rows = every.filter(({ one }) => one.at === at)
      .map(({ line, one }) => element("span", {}, swatch(line), `${line.name}: ${delayText(one)}`));
    return { rows: [inRows ? figure.rows[at] : `${figure.atLabel}: ${written(at, 4)}`, ...rows] };
  }

  return { height: inner + 44, margin: { l: inRows ? 16 + 6.6 * Math.min(30, extent(figure.rows.map((row) => row.length))[1]) : 54, r: 14, t: 4, b: 40 }, plot, describe };
}
