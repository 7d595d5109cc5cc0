// A figure: its panels as lines or as a grid, its legend, and the row that was picked.

const MOST_IN_LEGEND = 24;

const titleOf = ({ title, yLabel }) => [title, yLabel].filter(Boolean).join(" · ");
const valuesOf = (panel) => panel.lines.filter((line) => line.role === "value");
const namesOf = (lines) => [...new Set(lines.map((line) => line.name))];

function switchOf(labels, chosen, choose) {
  const buttons = labels.map((label, index) => element("button", { ariaPressed: String(index === chosen), onclick: () => choose(index) }, label));
  return element("span", { className: "switch" }, ...buttons);
}

class Figure {
  constructor(node, data) {
    this.data = data;
    this.state = { hidden: new Set(), focused: null, picked: null };
    this.attention = { example: 0 };
    this.isGrid = Boolean(data.gridRows);
    this.byPanel = data.gridRows === "panels";
    this.values = data.panels.flatMap(valuesOf);
    this.rows = this.byPanel ? data.panels.map(({ title, yLabel }) => title || yLabel) : namesOf(this.values);
    this.controls = element("div", { className: "controls" });
    this.panels = element("div", { className: data.kind === "strips" ? "panels strips" : "panels" });
    this.detail = element("div", { className: "detail" });
    [this.views, this.detailViews] = [[], []];
    node.querySelector(".chart").append(this.controls, this.panels, this.detail);
    this.build();
  }

  build() {
    this.views.forEach((view) => view.remove());
    this.views = this.isGrid ? this.gridViews() : this.data.panels.map((panel, index) => this.plainView(panel, index));
    this.panels.replaceChildren(...this.views.map((view) => view.node));
    const canSwitch = this.data.kind === "lines" && (this.rows.length > 2 || this.data.gridRows);
    const choose = (index) => {
      this.isGrid = index === 1;
      this.build();
    };
    this.controls.replaceChildren(
      ...(canSwitch ? [switchOf(["Lines", "Grid"], Number(this.isGrid), choose)] : []),
      this.isGrid ? this.picker() : this.legend(),
    );
    this.showPicked();
  }

  plainView(panel, index) {
    const { kind, panels } = this.data;
    if (kind === "delays") return new View(panel.title, delaysKind(this.data, panel, this.state));
    // A long column of strips repeats the time axis now and then.
    const strip = { isStrip: true, isFirst: !index, isLast: index === panels.length - 1 || index % 8 === 7, height: panels.length > 4 ? 52 : 80 };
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
    if (this.data.kind === "delays") return [];
    const { panels } = this.data;
    const key = (...children) => element("span", { className: "key" }, ...children);
    const shadings = [...new Set(panels.flatMap((panel) => panel.shadings.map(([, , kind]) => kind)))].map((kind) => {
      const patch = element("span", { className: "swatch" });
      patch.style.borderTop = `11px solid ${SHADINGS[kind]}66`;
      return key(patch, kind);
    });
    const used = {
      "✕ flagged": lines.some((line) => line.notes.some(([, places]) => places.some((at) => line.y[at] !== null))),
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
    const plain = (line) => (line.role === "reference" ? { ...line, look: { colour: null, shade: null } } : { ...line, look: { colour: 0, shade: null } });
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
    this.detailViews = panels.map((panel) => new View(titleOf(panel), linesKind(panel, state, { height: 140 })));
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
    this.build();
    return this.isGrid ? this.detail : this.views[panel].node;
  }
}
