// The panel: a list of cases, or one case with its values by rank and parameter.

const LISTED_AT_ONCE = 200;
const MOST_DRAWN_RANKS = 512;

function caseList(entries) {
  const list = h("div");
  const more = h("button", { type: "button" }, "Show more");
  const row = (entry) => [opener({ of: index.groups[entry.group], case: entry.id }, {}, entry.id), statusBadge(entry)];
  let listed = 0;
  const extend = () => {
    listed += LISTED_AT_ONCE;
    list.replaceChildren(table(["case", "status"], entries.slice(0, listed).map(row)));
    more.hidden = listed >= entries.length;
  };
  more.addEventListener("click", extend);
  extend();
  return [h("p", {}, badges(entries)), list, more];
}

// The last axis runs across and the one before it down. Each value of the others gets a grid of its own.
function meshPicture(mesh, atFault, order) {
  const total = mesh.reduce((product, [, size]) => product * size, 1);
  if (!mesh.length || total > MOST_DRAWN_RANKS) return null;
  const [across, columns] = mesh.at(-1), [down, rows] = mesh.at(-2) ?? ["", 1];
  const upTo = (count) => [...Array(count).keys()];
  const rankAt = (position) => order?.[position] ?? position;
  const cell = (rank) => atFault.has(rank)
    ? h("td", { class: "wrong", "aria-label": `rank ${rank}, at fault` }, `✗ ${rank}`)
    : h("td", {}, `${rank}`);
  const grids = upTo(total / columns / rows).map((block) => {
    const place = [];
    mesh.slice(0, -2).reduceRight((rest, [axis, size]) => (place.unshift(`${axis} ${rest % size}`), Math.floor(rest / size)), block);
    return h("table", {},
      place.length > 0 && h("caption", {}, place.join(", ")),
      h("tr", {}, down && h("th"), upTo(columns).map((i) => h("th", { scope: "col" }, `${across} ${i}`))),
      upTo(rows).map((j) => h("tr", {},
        down && h("th", { scope: "row" }, `${down} ${j}`),
        upTo(columns).map((i) => cell(rankAt((block * rows + j) * columns + i))))));
  });
  const caption = `Ranks on the mesh${atFault.size ? ". ✗ marks those at fault" : ""}.`;
  return h("figure", {}, h("figcaption", {}, caption), h("div", { class: "mesh scroll" }, grids));
}

const marked = (isWrong, text) => h("td", { class: isWrong && "wrong" }, isWrong ? `✗ ${text}` : text);

function rankTable(details) {
  const { norms = [], logged = [], coefficients = [], expected = {}, checks, failed } = details;
  if (!norms.length) return null;
  const cell = (values, rank, ...names) =>
    marked(names.some((name) => failed.includes(name) && checks[name]?.ranks?.includes(rank)), shown(values[rank]));
  const rows = norms.map((_, rank) => [
    `rank ${rank}`, cell(norms, rank, "norm", "nonfinite"), cell(logged, rank, "logged"), cell(coefficients, rank, "coefficient"),
  ]);
  const oneDevice = [details.suite === "recorded" ? "from its gradients" : "one device", shown(expected.norm), shown(expected.norm), shown(expected.coefficient)];
  return table(["", "norm", "logged norm", "coefficient"], [oneDevice, ...rows], { class: "nowrap", id: "by-rank" });
}

function checkTable({ checks, failed }) {
  const names = [...new Set([...failed, ...Object.keys(checks)])];
  const row = (name, check = checks[name] ?? {}) => [
    name,
    marked(failed.includes(name), check.grade ?? "failed"),
    shown(check.error, 3),
    shown(check.bound, 3),
    h("td", { class: check.message && "words" }, check.message),
  ];
  return names.length > 0 && table(["check", "grade", "relative error", "bound", "what was seen"], names.map((name) => row(name)), { class: "figures" });
}

// A recorded job lists every parameter, with its gradient before the clip beside the reference's.
function recordedTable({ params, reference }) {
  const row = (param) => [
    param.name, param.placement, marked(param.copies_differ, shown(param.norm, 6) + (param.copies_differ ? ", copies differ" : "")),
    ...(reference ? [marked(param.reference_grade === "outside", param.reference_grade ?? "–"), shown(param.reference_error, 3),
      shown(param.reference_bound, 3), shown(param.reference_factor, 6)] : []),
  ];
  const heads = ["parameter", "placement", "norm", ...(reference ? [`against ${reference}`, "relative error", "bound", "ratio of norms"] : [])];
  return params.length > 0 && table(heads, params.map(row), { class: "figures" });
}

function parameterTable({ params }) {
  const row = (param) => [
    param.name, param.placement, marked(param.ranks?.length > 0, shown(param.error, 3)), shown(param.factor, 9), param.ranks?.join(", ") ?? "–",
  ];
  return params.length > 0 && table(["parameter", "placement", "relative error", "factor", "ranks at fault"], params.map(row), { class: "figures" });
}

// Ranks that left the same text share one block.
function rankTexts({ ranks = [] }) {
  const blocks = new Map();
  for (const key of ["stack", "output"]) {
    for (const rank of ranks.filter((each) => each[key])) {
      const name = `${key}\n${rank[key]}`;
      if (!blocks.has(name)) blocks.set(name, { key, text: rank[key], members: [] });
      blocks.get(name).members.push(rank.rank);
    }
  }
  return [...blocks.values()].map(({ key, text, members }) =>
    h("details", {}, h("summary", {}, `${key} of rank${members.length > 1 ? "s" : ""} ${members.join(", ")}`), h("pre", {}, text)));
}

function caseView(entry, details, room) {
  const label = index.groups[entry.group];
  const siblings = opener({ of: label, layout: entry.layout, p: entry.norm }, {}, `All cases on ${entry.layout}, ${normTitles.get(entry.norm)}`);
  const heading = h("p", {}, statusBadge(entry), ` ${label} · `, siblings);
  if (!details) return [heading, h("p", {}, "This case's values are left out to keep the page small. The results file has them.")];
  const isJob = details.suite === "recorded";
  const part = (title, ...content) => content.flat().some(Boolean) && [h("h3", {}, title), content];
  const states = details.trouble && details.ranks &&
    table(["", "state"], details.ranks.map((rank) => [`rank ${rank.rank}`, `${rank.state ?? ""} ${rank.detail ?? ""}`]));
  const steps = details.steps?.map((step) => [step.norm, step.due_norm]);
  const facts = [
    details.expected && `max_norm: ${shown(details.expected.max_norm ?? "None")}`,
    details.collectives != null && `collectives in the clip: ${details.collectives}`,
    details.features && `features: ${details.features.join(", ")}`,
  ];
  return [
    heading,
    details.diagnosis && h("p", { id: "diagnosis" }, prose(details.diagnosis)),
    details.unlike_known && h("p", {}, prose(details.unlike_known)),
    details.diagnosis_error &&
      h("details", { id: "diagnosis-error", open: "" }, h("summary", {}, index.diagnosisFailed), h("pre", {}, details.diagnosis_error)),
    details.reason && h("p", { class: "hint" }, details.known && "Recorded as: ", prose(details.reason)),
    details.unlock && h("p", { class: "hint" }, prose(details.unlock)),
    details.notes?.map((note) => h("p", { class: "hint" }, prose(note))),
    details.advice?.map(({ sentence = "" }) => h("p", { class: "hint" }, "Advice: ", prose(sentence))),
    details.rerun && addCopyButton(h("div", { class: "command" }, h("pre", {}, details.rerun))),
    part("By rank", meshPicture(details.mesh ?? [], new Set(details.at_fault), details.mesh_ranks), rankTable(details), states, rankTexts(details)),
    part("Checks", checkTable(details)),
    isJob ? part("By parameter, before the clip", recordedTable(details)) : part("By parameter, worst first", parameterTable(details)),
    part("By step", steps && stepPlot([{ label: entry.layout, steps, differs: details.failed.includes("trajectory") }], room)),
    h("p", { class: "hint" }, facts.filter(Boolean).join(" · ")),
  ];
}

// A title and content for what the address names, or null if it names nothing.
async function panelFor(view, room) {
  if (!view.case && !view.layout && !view.finding) return null;
  const own = casesOf[index.groups.indexOf(view.of)] ?? new Map();
  if (view.case) {
    const entry = own.get(view.case);
    return [view.case, entry ? caseView(entry, await detailsOf(entry), room) : [h("p", {}, "This report has no such case.")]];
  }
  const isNamed = view.finding
    ? (entry) => entry.findings.includes(Number(view.finding))
    : (entry) => entry.layout === view.layout && entry.norm === view.p;
  const named = [...own.values()].filter(isNamed), entries = named.filter(matcher({ ...filters(), impl: "" }));
  const hidden = named.length > entries.length && h("p", { class: "hint" }, `The filters hide ${named.length - entries.length} more.`);
  const title = view.finding ? "the cases of one finding" : `${view.layout}, ${normTitles.get(view.p)}`;
  return [`${view.of}: ${title}`, [caseList(entries), hidden]];
}
