// Findings, advice and what was not judged arrive as HTML. Here they are counted again, over the cases that the filters leave.

const ALWAYS_OPEN = 3, MOST_NEW_OPEN = 10, MOST_CLEAN_LAYOUTS = 8;

// Returns the summaries of one kind that have a matching case, each with those cases. The others are hidden.
function recount(kind, matches) {
  const counted = all(`[data-${kind}]`).map((element) => {
    const number = Number(element.dataset[kind]), entries = membersOf(kind, number).filter(matches);
    element.hidden = !entries.length;
    for (const count of all(".cases", element)) count.textContent = plural(entries.length, "case");
    return { element, number, entries };
  });
  return counted.filter(({ entries }) => entries.length);
}

// The example is the most ordinary case that the filters leave, with its own sentence and command.
async function showExample({ element, number, entries: [entry] }, kind) {
  if (entry.number === (element.shownCase ?? index.members[kind][number][0])) return;
  element.shownCase = entry.number;
  replace(element.querySelector(".example"), caseLink(entry));
  if (kind === "reason") return;
  const details = await detailsOf(entry);
  if (element.shownCase !== entry.number) return;
  const [sentence, fix] = kind === "finding"
    ? details?.sentences[number] ?? [details?.diagnosis, details?.fixes[0]]
    : [details?.advice.find((each) => each.kind === element.dataset.kind).sentence];
  if (fix) element.querySelector(".fix span")?.replaceChildren(...prose(fix));
  if (element.querySelector(".where")) element.querySelector(".where").textContent = details?.sites[0] ?? "";
  replace(element.querySelector(".sentence"), prose(sentence ?? "This case's values are left out to keep the page small."));
  element.querySelector(".terms")?.replaceWith(glossary(termsIn(element.querySelector("h4").textContent, sentence)));
  element.querySelector("h4 .badge")?.replaceWith(badge(entry.outcome));
  element.querySelector(".command").hidden = !details;
  element.querySelector(".command pre").textContent = details?.rerun ?? "";
  element.querySelector(".command button").textContent = "Copy";
}

// A case id names its layout second.
const inputOf = ({ id }) => id.replace(/\/[^/]*/, "");

// Every layout with a case of the finding, and then those on which the same inputs ran without it.
function showLayouts({ element, number, entries }) {
  const byLayout = groupBy(entries, (entry) => entry.layout), inputs = new Set(entries.map(inputOf));
  const chip = (layout) => opener({ finding: `${number}`, layout }, { class: "chip" }, `${layout} `, h("b", {}, grouped(byLayout.get(layout).length)));
  const passing = new Set([...inputs].flatMap((input) => passedByInput.get(`${entries[0].group} ${input}`) ?? []).map(({ layout }) => layout));
  const clean = index.layouts.filter((layout) => passing.has(layout) && !byLayout.has(layout));
  replace(element.querySelector(".layouts"),
    index.layouts.filter((layout) => byLayout.has(layout)).map((layout) => [chip(layout), " "]),
    clean.length > 0 && h("span", { class: "hint", title: clean.join(", ") }, `Such cases pass on ${some(clean, MOST_CLEAN_LAYOUTS)}.`));
}

const passedByInput = groupBy(cases.filter(STATUSES.pass), (entry) => `${entry.group} ${inputOf(entry)}`);

function drawFindings(chosen) {
  const findings = recount("finding", matcher(chosen)), view = state();
  findings.forEach((finding, i) => {
    const isNew = finding.entries[0].outcome !== "known";
    finding.element.open = isOpen(finding.element.dataset.fold, i < (isNew ? MOST_NEW_OPEN : ALWAYS_OPEN), view);
    showLayouts(finding);
  });
  for (const rank of all("#findings .rank")) {
    const count = all(".finding:not([hidden])", rank).length;
    rank.querySelector(".count").textContent = plural(count, "finding");
    rank.hidden = !count;
  }
  const members = findings.flatMap(({ entries }) => entries), failures = new Set(members).size;
  const overlap = members.length > failures ? ", some of which have several faults" : "";
  byId("findings-count").textContent = `${plural(findings.length, "finding")} in ${plural(failures, "failed case")}${overlap}.`;
  byId("findings-count").parentElement.hidden = !findings.length;
  byId("no-findings").hidden = !index.members.finding.length || findings.length > 0;
  return findings.map((finding) => showExample(finding, "finding"));
}

// The commonest reasons come first, and the others wait behind a button, so that the findings stay on the first screen.
function drawReasons(chosen) {
  if (!byId("not-judged")) return [];
  const reasons = recount("reason", matcher(chosen)).sort((a, b) => b.entries.length - a.entries.length), view = state();
  const most = innerWidth < 900 ? 2 : 6, showsAll = isOpen("reasons", false, view), total = (own) => own.reduce((sum, { entries }) => sum + entries.length, 0);
  reasons.forEach(({ element, entries }, i) => {
    element.querySelector(".number").textContent = grouped(entries.length);
    element.hidden = i >= most && !showsAll;
    element.open = isOpen(element.dataset.fold, reasons.length === 1 && most > 2, view);
    byId("reasons").append(element);
  });
  const rest = reasons.slice(most), button = byId("more-reasons");
  button.hidden = !rest.length;
  button.ariaExpanded = showsAll;
  button.textContent = showsAll ? "Show fewer reasons" : `${plural(rest.length, "more reason")}, for ${plural(total(rest), "case")}`;
  byId("not-judged-count").textContent = `${plural(total(reasons), "case")}.`;
  byId("not-judged").hidden = !reasons.length;
  return reasons.map((reason) => showExample(reason, "reason"));
}

function drawAdvice(chosen) {
  const advice = recount("advice", matcher(chosen));
  if (byId("advice")) byId("advice").hidden = !advice.length;
  return advice.map((each) => showExample(each, "advice"));
}

async function drawSummaries(chosen, byGroup) {
  for (const item of all("#implementations li")) {
    const group = Number(item.dataset.group);
    item.hidden = casesOf[group].size ? !byGroup[group].length : Boolean(chosen.impl) && chosen.impl !== index.groups[group];
    if (item.querySelector(".badges")) replace(item.querySelector(".badges"), badges(byGroup[group]));
  }
  byId("implementations").firstElementChild.textContent = plural(all("#implementations li:not([hidden])").length, "implementation");
  for (const jobs of all(".jobs")) jobs.hidden = !byGroup[index.groups.indexOf(jobs.dataset.impl)].length;
  for (const figure of all(".weights")) {
    figure.hidden = !byGroup[index.groups.indexOf(figure.closest(".jobs").dataset.impl)].some(({ id }) => id === figure.dataset.job);
  }
  await Promise.all([...drawFindings(chosen), ...drawReasons(chosen), ...drawAdvice(chosen)]);
}
