// Building elements, reading the packed data, and the state that lives in the address.
// Text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const BAD = ["fail", "error", "hang", "crash"];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null && child !== ""));
  return element;
}

const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function table(heads, rows, attributes = {}) {
  const head = h("thead", {}, h("tr", {}, heads.map((text) => h("th", { scope: "col" }, text))));
  const row = ([first, ...rest]) =>
    h("tr", {}, h("th", { scope: "row" }, first), rest.map((cell) => (cell?.tagName === "TD" ? cell : h("td", {}, cell))));
  return h("div", { class: "scroll" }, h("table", attributes, head, h("tbody", {}, rows.map(row))));
}

const prose = (text) => text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", {}, part) : part));
const grouped = (count) => count.toLocaleString("en");

// JSON has no non-finite numbers, so they arrive as strings.
const toNumber = (value) => (typeof value === "string" ? Number(value.replace("inf", "Infinity")) : value ?? NaN);

function shown(value, digits = 17) {
  if (typeof value !== "number") return value ?? "–";
  const rounded = Number(value.toPrecision(digits));
  return rounded && Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

function addCopyButton(box) {
  const button = h("button", { type: "button", "aria-label": "Copy the command" }, "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(box.firstElementChild);
    try {
      await navigator.clipboard.writeText(box.firstElementChild.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
  });
  box.append(button);
  return box;
}

const unpacked = new Map();

async function unpack(name) {
  const element = byId(`data-${name}`);
  if (!element) return null;
  if (!unpacked.has(name)) {
    const bytes = Uint8Array.from(atob(element.textContent), (letter) => letter.charCodeAt(0));
    unpacked.set(name, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return unpacked.get(name);
}

const index = await unpack("index");
const normTitles = new Map(index.norms);
const cases = index.cases.id.map((_, number) => {
  const entry = { number };
  for (const name in index.cases) entry[name] = index.cases[name][number];
  return entry;
});
const casesOf = index.groups.map(() => new Map());
for (const entry of cases) casesOf[entry.group].set(entry.id, entry);

const detailsOf = async ({ number }) => (await unpack(`cases-${Math.floor(number / index.block)}`))?.[number % index.block];

function badge(outcome, text = outcome) {
  return h("span", { class: `badge ${outcome}` }, h("span", { "aria-hidden": "true" }, index.glyphs[outcome]), ` ${text}`);
}

const statusBadge = (entry) => badge(entry.outcome, entry.outcome === "known" ? `known ${entry.status}` : entry.status);

// Pairs of outcome and count, the gravest first.
function tally(entries) {
  const counts = {};
  for (const { outcome } of entries) counts[outcome] = (counts[outcome] ?? 0) + 1;
  return Object.keys(index.glyphs).filter((outcome) => counts[outcome]).map((outcome) => [outcome, counts[outcome]]);
}

const badges = (entries) => tally(entries).map(([outcome, count]) => [badge(outcome, `${grouped(count)} ${outcome}`), " "]);

const FILTERS = ["impl", "norm", "dtype", "status"];
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const addressOf = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`.replaceAll("%2F", "/");
const filters = () => Object.fromEntries(FILTERS.map((name) => [name, state()[name] ?? ""]));

// A link that opens the panel. It keeps whatever filters are set when it is followed.
const opener = (view, attributes, ...children) => h("a", { href: addressOf(view), "data-open": "", ...attributes }, children);

function matcher({ impl, norm, dtype, status }) {
  const hasStatus = (entry) =>
    status === "any failure" ? BAD.includes(entry.status) : status === entry.status || status === entry.outcome;
  return (entry) =>
    (!impl || index.groups[entry.group] === impl) &&
    (!norm || entry.norm === norm) &&
    (!dtype || entry.dtype === dtype) &&
    (!status || hasStatus(entry));
}
