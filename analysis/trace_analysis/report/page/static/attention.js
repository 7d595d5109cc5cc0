// Where one head attends on an example, at two checkpoints side by side.

/** `choice` says which example, and under `side` which checkpoint. */
function attentionKind(head, choice, side) {
  const { heads, examples } = report.patterns;

  function shareAt(query, key) {
    const { tokens, percent } = examples[choice.example];
    const found = percent[((choice[side] * heads.length + heads.indexOf(head)) * tokens.length + query) * tokens.length + key];
    return found === null ? null : found / 100;
  }

  function plot(view) {
    const { tokens } = examples[choice.example];
    const z = tokens.map((_, query) => tokens.map((_, key) => shareAt(query, key)));
    const colorbar = { thickness: 8, xpad: 4, ypad: 0, outlinewidth: 0, x: 1 };
    const colorscale = [[0, "#f7f9fb"], [0.15, "#a8cfe8"], [0.5, "#0072b2"], [1, "#06213a"]];
    return {
      traces: [{ type: "heatmap", z, zmin: 0, zmax: 1, colorscale, colorbar }],
      layout: {
        xaxis: { ...rowAxis(tokens, view.inner.width, { upward: true }), tickangle: -90 },
        yaxis: rowAxis(tokens, view.inner.height),
      },
    };
  }

  function describe(x, y) {
    const { tokens } = examples[choice.example];
    const [query, key] = [Math.round(y), Math.round(x)];
    if (!(query in tokens && key in tokens)) return null;
    return { rows: [`from ${tokens[query]}`, `to ${tokens[key]}`, `share ${written(shareAt(query, key))}`] };
  }

  return { height: Math.min(510, innerWidth + 30), margin: { l: 84, r: 44, t: 4, b: 84 }, plot, describe };
}

function chooser(label, options, chosen, choose) {
  const select = element("select", { onchange: () => choose(select.selectedIndex) }, ...options.map((text) => element("option", {}, text)));
  select.selectedIndex = chosen;
  return element("label", {}, `${label} `, select);
}

/** The checkpoints start as those around the marked interval, or as the first and the last. */
function attentionOf(head, choice) {
  const { times, examples } = report.patterns;
  const [from, to] = axis.marked ?? [-Infinity, Infinity];
  choice.before = Math.max(0, times.findLastIndex((time) => time <= from));
  choice.after = Math.min(times.length - 1, firstFrom(times, to));
  const chosen = (field) => (index) => {
    choice[field] = index;
    redraw();
  };
  const names = times.map((time) => `${report.axis.unit} ${timeText(time)}`);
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
