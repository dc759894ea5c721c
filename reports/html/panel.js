// The panel shows what the address names: one case, or a list of them.

const LISTED_AT_ONCE = 200;
const SUMMARY_TITLES = { finding: "the cases of one finding", advice: "the cases with one piece of advice", reason: "the cases that one reason left unjudged" };

function caseList(entries, view) {
  const listed = Math.max(Number(view.listed) || 0, LISTED_AT_ONCE), namesGroups = new Set(entries.map(({ group }) => group)).size > 1;
  const row = (entry) => present([caseLink(entry), namesGroups && index.groups[entry.group], statusBadge(entry)]);
  const more = h("button", { type: "button" }, `Show more (${grouped(entries.length - listed)} left)`);
  more.addEventListener("click", () => amend({ ...state(), listed: listed + LISTED_AT_ONCE }));
  const list = table(present(["case", namesGroups && "implementation", "status"]), entries.slice(0, listed).map(row), { class: "list" });
  return [h("p", { class: "badges" }, badges(entries)), list, listed < entries.length && more];
}

// A typed address may leave out the implementation.
async function oneCase(view, room) {
  const found = cases.filter((entry) => entry.id === view.case && (!view.of || index.groups[entry.group] === view.of));
  if (found.length === 1) return caseView(found[0], view, room);
  if (found.length) return caseList(found, view);
  return h("p", {}, `This report has no such case${view.of ? ` for ${view.of}` : ""}. Close this, and choose a cell of the matrix.`);
}

// A title and content for what the address names, or null if it names nothing.
async function panelFor(view, room) {
  if (view.case) return [view.case, await oneCase(view, room)];
  const kind = SUMMARIES.find((each) => view[each]);
  if (!kind && !view.layout) return null;
  const isNamed = (entry) =>
    (!view.of || index.groups[entry.group] === view.of) && (!view.layout || entry.layout === view.layout) && (!view.p || entry.norm === view.p);
  const named = (kind ? membersOf(kind, view[kind]) : cases).filter(isNamed), entries = named.filter(matcher(view));
  const owner = kind ? index.groups[membersOf(kind, view[kind])[0].group] : view.of;
  const title = present([SUMMARY_TITLES[kind], view.layout, normTitles.get(view.p)]).join(", ");
  const hidden = named.length > entries.length && h("p", { class: "hint" }, `The filters hide ${grouped(named.length - entries.length)} more.`);
  return [owner ? `${owner}: ${title}` : title, [named.length ? caseList(entries, view) : h("p", {}, "This report has no such case."), hidden]];
}
