// The address holds the whole view, so that a reload, a new tab and the back button all give it again.

const FILTERS = ["impl", "norm", "dtype", "status"];
const SUMMARIES = ["finding", "advice", "reason"];
const PANEL = ["of", "case", "layout", "p", ...SUMMARIES, "listed"];
const PARITY = ["parity", "set", "baseline"];
const HEAT = ["when", "name", "only", "param"];
const FOLDS = ["open", "shut"];

const labelled = (values) => values.map((value) => [value, value]);
const choices = {
  impl: labelled([...index.groups].sort((a, b) => a.localeCompare(b, "en", { numeric: true }))),
  norm: index.norms,
  dtype: labelled([...new Set(index.cases.dtype)].filter(Boolean).sort()),
  status: labelled(Object.keys(STATUSES)),
};
// These parts name one thing of a list. Others are checked where they are used.
const CLOSED = {
  ...choices,
  of: choices.impl,
  parity: choices.impl,
  p: choices.norm,
  layout: labelled(index.layouts),
  ...Object.fromEntries(SUMMARIES.map((kind) => [kind, labelled(index.members[kind].map((_, number) => `${number}`))])),
};

// Returns the parts that make sense, and the others as they were typed. "L2" may stand for the norm "2".
function readAddress() {
  const values = { open: [], shut: [] }, ignored = [];
  for (const [name, typed] of new URLSearchParams(location.hash.slice(1))) {
    const value = Object.hasOwn(CLOSED, name) ? CLOSED[name].find((choice) => choice.includes(typed))?.[0] : typed;
    if (FOLDS.includes(name)) values[name].push(typed);
    else if (value !== undefined && [...FILTERS, ...PANEL, ...PARITY, ...HEAT, "at"].includes(name)) values[name] = value;
    else if (typed || !Object.hasOwn(CLOSED, name)) ignored.push(typed ? `${name}=${typed}` : name);
  }
  return { values, ignored };
}

const state = () => readAddress().values;
const pick = (values, names) => Object.fromEntries(names.map((name) => [name, values[name] ?? ""]));
const filters = () => pick(state(), FILTERS);
const cleared = (...names) => pick({}, names.flat());

function addressOf(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().filter(Boolean).map((each) => [name, each]));
  return `#${new URLSearchParams(pairs)}`.replaceAll("%2F", "/");
}

// A link names what the panel is to show. Its address is completed with the rest of the view.
const opener = (view, attributes, ...children) => h("a", { "data-view": addressOf(view).slice(1), ...attributes }, children);
const caseLink = (entry, text = entry.id, attributes = {}) => opener({ of: index.groups[entry.group], case: entry.id }, attributes, text);

function completeLinks() {
  const rest = { ...state(), ...cleared(PANEL) };
  for (const link of all("a[data-view]")) {
    link.href = addressOf({ ...rest, ...Object.fromEntries(new URLSearchParams(link.dataset.view)) });
  }
}

// A fold follows the page's own choice until the reader opens or shuts it.
function isOpen(key, byDefault, { open, shut } = state()) {
  return open.includes(key) || (byDefault && !shut.includes(key));
}

function withFold(key, isNowOpen) {
  const values = state();
  for (const name of FOLDS) values[name] = values[name].filter((each) => each !== key);
  values[isNowOpen ? "open" : "shut"].push(key);
  return values;
}
