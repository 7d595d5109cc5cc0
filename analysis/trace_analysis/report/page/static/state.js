// All that the reader has chosen. Every chart and control is drawn from it, and only `update`
// changes it, so no two parts of the page can disagree.

/** Filled by page.js with the payload. */
const report = {};

const state = {
  log: false, // of the time axis
  shown: [0, 1], // its ends
  picked: null, // the name of a head, a layer or another row, in every figure that has it
  finding: null, // the link that was followed: its `link`, `marked` interval, `figure`, `panel` and `line`
  hidden: {}, // by legend, the names of the lines that are switched off
  isGrid: {}, // by figure, where that is not how it opens
  attention: { example: 0, before: null, after: null }, // null is around the marked interval
  searches: {}, // by table
  isPrinting: false,
};

/** Keeps a node in step with the state: `show` is called now, and after every change. */
function bound(node, show) {
  node.classList.add("bound");
  node.follow = () => show(node);
  node.follow();
  return node;
}

/** As `bound`, for work that is done again only when `key()` has changed. `show` gets that key. */
function boundTo(key, node, show) {
  let shown;
  return bound(node, () => {
    if (key() === shown) return;
    shown = key();
    show(node, shown);
  });
}

function update(changes) {
  // A pick also opens curves in the figures above, which must not push this one away.
  const anchor = document.activeElement?.closest("figure");
  const top = anchor?.getBoundingClientRect().top;
  Object.assign(state, changes);
  fitAxis();
  for (const node of document.querySelectorAll(".bound")) if (node.isConnected) node.follow();
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - top);
  redraw();
}

/** Changes one entry of a field that is an object. */
const updateIn = (field, key, value) => update({ [field]: { ...state[field], [key]: value } });

/** A second pick of the same row clears it. */
const pick = (name) => update({ picked: name === state.picked ? null : name, finding: state.finding && { ...state.finding, line: null } });
