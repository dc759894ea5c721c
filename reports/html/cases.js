// Reads the packed data, and counts cases. Every count on the page comes from the one index.

const BAD = ["fail", "error", "hang", "crash"];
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

// The cases of a finding, a piece of advice or a reason for not judging, the most ordinary first.
const membersOf = (kind, number) => index.members[kind][number].map((member) => cases[member]);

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

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// As in the verdict, a known failure counts as "known" and as nothing else.
const STATUSES = {
  "new failure": (entry) => BAD.includes(entry.outcome),
  "any failure": (entry) => BAD.includes(entry.status),
  ...Object.fromEntries(Object.keys(index.glyphs).map((outcome) => [outcome, (entry) => entry.outcome === outcome])),
  "not judged": (entry) => ["unsupported", "skip"].includes(entry.outcome),
};

function matcher({ impl, norm, dtype, status }) {
  return (entry) =>
    (!impl || index.groups[entry.group] === impl) &&
    (!norm || entry.norm === norm) &&
    (!dtype || entry.dtype === dtype) &&
    (!status || STATUSES[status](entry));
}

const termsIn = (...texts) => Object.entries(index.terms.prose).filter(([term]) => new RegExp(`\\b${term}s?\\b`).test(texts.join(" ")));
const gradesAmong = (words) => Object.entries(index.terms.grades).filter(([term]) => words.some((word) => word.includes(term)));
