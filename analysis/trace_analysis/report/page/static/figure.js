// A figure: its panels as lines or as a grid, its legend, and the curves of the row that is picked.

const MOST_IN_LEGEND = 24;

const titleOf = ({ title, yLabel }) => [title, yLabel].filter(Boolean).join(" · ");
const valuesOf = (panel) => panel.lines.filter((line) => line.role === "value");
const isOverTime = ({ kind }) => !["delays", "cells"].includes(kind);
const isOfSeries = (figure) => isOverTime(figure) && figure.kind !== "stretches";
const namesOf = (lines) => [...new Set(lines.map((line) => line.name))];
const hiddenIn = (legend) => state.hidden[legend] ?? [];

/** `chosen()` gives the index that the state holds, and `choose` is told a new one. */
function chooser(label, options, chosen, choose) {
  const select = element("select", { onchange: () => choose(select.selectedIndex) }, ...options.map((text) => element("option", {}, text)));
  return element("label", {}, `${label} `, bound(select, () => (select.selectedIndex = chosen())));
}

/** Its children are made again whenever `key()` changes. */
function region(className, key, make) {
  return boundTo(key, element("div", { className }), (node, shown) => {
    for (const view of node.querySelectorAll(".view")) viewOf.get(view).remove();
    node.replaceChildren(...make(shown));
  });
}

/** The index of the checkpoint that is shown as "before" or "after". */
function attentionStep(side) {
  const [{ times }, [from, to]] = [report.patterns, state.finding?.marked ?? [-Infinity, Infinity]];
  const around = side === "before" ? times.findLastIndex((time) => time <= from) : firstFrom(times, to);
  return state.attention[side] ?? within(times, around);
}

function attentionOf(head) {
  const { times, examples } = report.patterns;
  const sides = times.length > 1 ? { before: "Before", after: "After" } : { after: "Attention" };
  const views = Object.entries(sides).map(([side, title]) => {
    const heading = chooser(title, times.map(when), () => attentionStep(side), (index) => updateIn("attention", side, index));
    return new View(title, attentionKind(head, () => attentionStep(side)), heading).node;
  });
  const titles = examples.map(({ title }) => title);
  return [
    element("h4", {}, chooser(`${head}'s attention on`, titles, () => state.attention.example, (index) => updateIn("attention", "example", index))),
    element("div", { className: "panels attention" }, ...views),
    element("p", { className: "aside" }, "Rows and columns are named by position and token. Each row shows the share of its attention that goes to each column. Of a long example, only the numbered positions are kept."),
  ];
}

function marksUsed(panels) {
  const key = (...children) => element("span", { className: "key" }, ...children);
  const lines = panels.flatMap((panel) => panel.lines);
  const shadings = [...new Set(panels.flatMap((panel) => panel.shadings.map(([, , kind]) => kind)))]
    .map((kind) => key(element("span", { className: "swatch", style: `border-top: 11px solid ${report.shadings[kind]}66` }), kind));
  const occasions = [...new Set(panels.flatMap((panel) => panel.occasions.map(([, cause]) => report.occasions[cause])))]
    .map(([colour, name]) => key(element("span", { className: "swatch upright", style: `border-color: ${colour}` }), name));
  const used = {
    "✕ flagged": lines.some((line) => flaggedOf(line).length),
    "╷ undefined": lines.some((line) => line.y.includes(null)),
    "┊ stage complete": panels.some((panel) => panel.stages.length),
    "╎ crossing": panels.some((panel) => panel.crossing !== null),
    "orange bar: damaged checkpoint": panels.some((panel) => panel.gaps.length),
  };
  return [...shadings, ...occasions, ...Object.keys(used).filter((text) => used[text]).map((text) => key(text))];
}

/** A click hides or shows a line. With the shift key it shows it alone, with what goes with it. */
function lineButtons(id, lines) {
  const colours = new Map(lines.map((line) => [line.name, line.colour]));
  const isListed = (line) => line.name && !(line.role === "seed" && line.colour === colours.get(line.of));
  const named = new Map(lines.filter(isListed).map((line) => [line.name, line]));
  const hide = (names) => updateIn("hidden", id, names);
  const buttons = [...named].map(([name, line]) => {
    const others = [...named.values()].filter((other) => ![name, line.of].includes(other.name) && other.of !== name && other.role !== "reference");
    const onclick = ({ shiftKey }) => {
      if (shiftKey && line.role !== "reference") hide(namesOf(others));
      else hide(hiddenIn(id).includes(name) ? hiddenIn(id).filter((other) => other !== name) : [...hiddenIn(id), name]);
    };
    const button = element("button", { title: "Click to hide, or shift-click to show alone", onclick }, swatch(line), name);
    return bound(button, () => (button.ariaPressed = String(!hiddenIn(id).includes(name))));
  });
  const restore = element("button", { className: "restore", onclick: () => hide([]) }, "Show all lines");
  const listed = buttons.length <= MOST_IN_LEGEND ? buttons : [element("details", {}, element("summary", {}, `${buttons.length} lines`), ...buttons)];
  return [...listed, bound(restore, () => (restore.hidden = !hiddenIn(id).length))];
}

class Figure {
  constructor(id, data, isSmall) {
    Object.assign(this, { id, data, isSmall, byPanel: data.gridRows === "panels", values: data.panels.flatMap(valuesOf) });
    this.rows = this.byPanel ? data.panels.map(({ title, yLabel }) => title || yLabel) : namesOf(this.values);
    const views = () => (this.isGrid ? this.gridViews() : data.panels.map((panel, index) => this.plainView(panel, index)));
    this.nodes = [
      element("div", { className: "controls" }, ...this.controls()),
      region(data.kind === "strips" ? "panels strips" : "panels", () => this.isGrid, () => views().map((view) => view.node)),
      region("detail", () => (this.isGrid && this.rows.includes(state.picked) ? state.picked : null), (row) => (row === null ? [] : this.detailOf(row))),
    ];
  }

  get isGrid() {
    return state.isGrid[this.id] ?? Boolean(this.data.gridRows);
  }

  /** The row that holds a line of a panel, if the figure is shown as a grid. */
  rowOf(panel, line) {
    return this.isGrid ? (this.byPanel ? this.rows[panel] : line) : null;
  }

  legend(id, panels) {
    const isBare = this.data.kind === "strips" || (this.isSmall && this.values.length === 1);
    const buttons = isBare ? [] : lineButtons(id, panels.flatMap((panel) => panel.lines));
    return element("div", { className: "legend" }, ...buttons, ...(isOverTime(this.data) ? marksUsed(panels) : []));
  }

  controls() {
    const { kind, gridRows, panels } = this.data;
    const legend = bound(this.legend(this.id, panels), (node) => (node.hidden = this.isGrid));
    const canSwitch = kind === "lines" && !this.isSmall && (this.rows.length > 2 || gridRows);
    if (!(canSwitch || gridRows)) return [legend];
    const button = (label, asGrid) => bound(
      element("button", { onclick: () => updateIn("isGrid", this.id, asGrid) }, label),
      (node) => (node.ariaPressed = String(asGrid === this.isGrid)),
    );
    const choice = chooser("Click a row for its curve, or choose", ["none", ...this.rows], () => this.rows.indexOf(state.picked) + 1, (index) => pick(this.rows[index - 1] ?? null));
    const switches = canSwitch ? [element("span", { className: "switch" }, button("Lines", false), button("Grid", true))] : [];
    return [...switches, legend, bound(choice, (node) => (node.hidden = !this.isGrid))];
  }

  /** Of the lines of one panel, with the frame that a finding's link leads to. */
  linesView(title, panel, index, legend, how) {
    const linked = () => (state.finding?.figure === this.id && state.finding.panel === index ? state.finding.line : null);
    const view = new View(title, linesKind(panel, () => hiddenIn(legend), () => linked() ?? (legend === this.id ? state.picked : null), how));
    bound(view.node, (node) => node.classList.toggle("linked", linked() !== null));
    return view;
  }

  plainView(panel, index) {
    const { kind, panels } = this.data;
    if (kind === "delays") return new View(panel.title, delaysKind(this.data, panel, () => hiddenIn(this.id)));
    if (kind === "cells") return new View(panel.title, cellsKind(this.data, panel));
    if (kind === "stretches") return new View("", stretchesKind(this.data, panel));
    // A long column of strips repeats the time axis now and then.
    const strip = { isStrip: true, isFirst: !index, isLast: index === panels.length - 1 || index % 8 === 7, height: panels.length > 4 ? 48 : 76 };
    const how = kind === "strips" ? strip : { isCrossing: kind === "crossing", ...(this.isSmall && { height: 84 }) };
    return this.linesView(kind === "crossing" ? panel.title : titleOf(panel), panel, index, this.id, how);
  }

  gridViews() {
    const { panels, kind, valueLabel } = this.data;
    if (this.byPanel) {
      return namesOf(this.values).map((name) => {
        const rows = panels.flatMap((panel, index) => valuesOf(panel).filter((line) => line.name === name).map((line) => ({ ...line, name: this.rows[index] })));
        const columns = [...new Set(panels.flatMap((panel) => panel.columns))].sort((a, b) => a - b);
        return new View(titleOf({ title: name, yLabel: panels[0].title && panels[0].yLabel }), gridKind({ ...panels[0], columns }, rows));
      });
    }
    return panels.map((panel) => {
      const rows = valuesOf(panel);
      const title = [titleOf(panel), valueLabel && `colour: ${valueLabel}`].filter(Boolean).join(" · ");
      const isLayout = panel.columns.length === 1 && rows.every((line) => HEAD.test(line.name));
      return new View(title, isLayout ? headsKind(rows) : gridKind(panel, rows, { upward: kind === "heatmap" }));
    });
  }

  /** The panels that a row has, each with its index, and with only the row's lines and their references. */
  panelsOf(row) {
    const every = [...this.data.panels.entries()];
    if (this.byPanel) return [every[this.rows.indexOf(row)]];
    const isOwn = (line) => (line.role === "value" ? line.name === row : line.of === row || (line.role === "reference" && !line.of));
    const plain = (line) => ({ ...line, colour: line.role === "reference" ? GREY : "#0072b2", dash: "solid" });
    return every.filter(([, panel]) => valuesOf(panel).some(isOwn))
      .map(([index, panel]) => [index, { ...panel, yLabel: this.data.valueLabel || panel.yLabel, lines: panel.lines.filter(isOwn).map(plain) }]);
  }

  detailOf(row) {
    const [panels, legend, head] = [this.panelsOf(row), `${this.id} ${row}`, row.match(HEAD)];
    const curves = panels.map(([index, panel]) => this.linesView(titleOf(panel), panel, index, legend, { height: 136 }).node);
    const hasAttention = report.patterns?.heads.includes(row) && this.values.some((line) => line.isHead);
    return [
      element("h4", {}, head ? `${row}: head ${head[2]} of layer ${head[1]} ` : `${row} `, element("button", { onclick: () => pick(null) }, "Close")),
      this.legend(legend, panels.map(([, panel]) => panel)),
      element("div", { className: "panels" }, ...curves),
      ...(hasAttention ? attentionOf(row) : []),
    ];
  }
}
