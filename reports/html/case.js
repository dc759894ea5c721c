// One case in the panel, with its values by rank, check, parameter and step.

const MOST_DRAWN_RANKS = 512, MOST_LISTED_PARAMS = 40;

const unnamedDims = (text) => text.replace(/\bdim(\d+)\b/g, "mesh dim $1");
const axisWords = (axis) => (axis === "world" ? "rank" : unnamedDims(axis).replace(/^mesh dim \d+$/, "$&:"));

// The last axis runs across and the one before it down. Each value of the others gets a grid of its own.
function meshPicture(mesh, atFault, order) {
  const total = mesh.reduce((product, [, size]) => product * size, 1);
  if (!mesh.length || total > MOST_DRAWN_RANKS) return null;
  mesh = mesh.map(([axis, size]) => [axisWords(axis), size]);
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

// A value is marked only if it is wrong in this very call.
function rankTable({ expected, norms = [], logged = [], coefficients = [], failed = {} }) {
  const columns = [[norms, expected?.norm, "norm", "nonfinite"], [logged, expected?.norm, "logged"], [coefficients, expected?.coefficient, "coefficient"]];
  const isWrong = (rank, [, , ...checks]) => checks.some((name) => failed[name]?.includes(rank));
  const looksRight = (column) => column[0].some((value, rank) => isWrong(rank, column) && shown(value) === shown(column[1]));
  const digits = columns.some(looksRight) ? 17 : 9;
  const rows = norms.map((_, rank) => [`rank ${rank}`, ...columns.map((column) => marked(isWrong(rank, column), shown(column[0][rank], digits)))]);
  const first = ["expected", ...columns.map(([, value]) => shown(value, digits))];
  return table(["", "norm", "logged norm", "factor on its worst shard"], [first, ...rows], { class: "by-rank" });
}

function callViews({ calls, suite, steps }) {
  const title = ({ number, failed = {} }) => {
    const which = suite === "trained" ? `Step ${number} of ${steps?.length ?? number}` : `${suite === "recorded" ? "Step" : "Call"} ${number}`;
    return Object.keys(failed).length ? `${which}, which fails ${Object.keys(failed).join(", ")}` : which;
  };
  const basis = ["trained", "recorded"].includes(suite) && "What is expected follows from the gradients that the clip was given, if it shows them. ";
  return calls.map((call) => [
    call.number > 0 && h("h4", {}, title(call)),
    rankTable(call),
    call.expected && h("p", { class: "hint" }, basis, `max_norm is ${shown(call.expected.max_norm ?? "None")}.`),
  ]);
}

function checkTable({ checks, failed, suite, calls }) {
  const names = [...new Set([...failed, ...Object.keys(checks)])];
  if (!names.length) return null;
  const row = (name, check = checks[name] ?? {}) => [
    [h("b", {}, name), h("span", { class: "meaning" }, index.terms.checks[name])],
    h("td", { class: failed.includes(name) && "wrong" }, h("span", { class: "grade" }, failed.includes(name) && "✗ ", check.grade ?? "failed")),
    check.error != null && shown(check.error, 3),
    check.bound != null && shown(check.bound, 3),
    h("td", { class: "words" }, check.message),
  ];
  const element = table(["check", "grade", "relative error", "bound", "what was seen"], names.map((name) => row(name)), { class: "cards checks" });
  const scope = ["trained", "recorded"].includes(suite) ? "steps" : calls.some(({ number }) => number) && "calls";
  return [scope && h("p", { class: "hint" }, `Each is the worst over all ${scope}.`), element, gradesIn(element)];
}

// The very cells that the comparison of layouts has for this case, against its baseline and against the reference.
async function comparisonOf(entry, view) {
  const has = (column, number) => number > 0 && column.entry === entry && column.figures;
  const set = entry.compared ? (await setsOf(entry.group)).find(({ columns }) => columns.some(has)) : null;
  if (!set) return null;
  const own = set.columns.find(has), chosen = baselineOf(set, set.title === view.set && view.baseline);
  const others = [...new Set([chosen, set.columns[0]])].filter((column) => column !== own);
  const row = ([i, quantity]) => [
    quantity, own.figures[i].value != null && shown(own.figures[i].value), ...others.map((other) => figureCell(own.figures[i], other.figures[i], false)),
  ];
  const element = table(["", "value", ...others.map(({ label }) => `against ${label}`)], quantitiesOf([own]).map(row), { id: "compared", class: "cards" });
  const address = { parity: index.groups[entry.group], set: set.title, baseline: set.shared && own.label, at: "parity" };
  const link = opener(address, {}, set.shared ? "Set the other layouts against this one" : "Show every parameter");
  return [h("p", { class: "hint" }, `${set.title} · `, link), element, gradesIn(element)];
}

// An audit and a recorded job list every parameter. The heat map has them all.
function parameterTable({ params, suite }) {
  const isOffReference = (param) => param.reference_grade === "outside";
  const isWrong = (param) => param.ranks?.length > 0 || Boolean(param.copies_differ) || isOffReference(param);
  const gravity = (param) => 2 * Boolean(param.holds) + isWrong(param);
  const listed = [...params].sort((a, b) => gravity(b) - gravity(a)).slice(0, MOST_LISTED_PARAMS);
  // Of a recorded job, `error` is only that of the clip's scaling, which can be right for a wrong gradient.
  const isScaledWrongly = (param) => param.ranks?.length > 0 && !(suite === "recorded" && (param.copies_differ || isOffReference(param)));
  const columns = [
    ["holds", (param) => param.holds],
    ["error against the reference", (param) => param.reference_error != null && marked(isOffReference(param), shown(param.reference_error, 3))],
    ["copies differ by", (param) => param.copies_differ && marked(true, shown(param.copies_error ?? "some", 3))],
    [suite === "recorded" ? "error of the scaling alone" : "relative error", (param) => param.error != null && marked(isScaledWrongly(param), shown(param.error, 3))],
    ["factor", (param) => param.factor != null && shown(param.factor, 6)],
    ["ranks at fault", (param) => param.ranks?.join(", ")],
    ["norm", (param) => param.norm != null && shown(param.norm, 6)],
    ["placement", (param) => param.placement && unnamedDims(param.placement)],
  ].filter(([, textOf]) => listed.some(textOf));
  const row = (param) => [h("span", { class: isWrong(param) && "wrong" }, isWrong(param) && "✗ ", param.name), ...columns.map(([, textOf]) => textOf(param))];
  return params.length > 0 && [
    table(["parameter", ...columns.map(([title]) => title)], listed.map(row), { class: "cards" }),
    params.length > listed.length && h("p", { class: "hint" }, `The heat map has all ${plural(params.length, "parameter")}.`),
  ];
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
    h("details", { "data-fold": `${key}-${members[0]}`, open: isOpen(`${key}-${members[0]}`, false) && "" }, h("summary", {}, `${key} of rank${members.length > 1 ? "s" : ""} ${members.join(", ")}`), h("pre", {}, text)));
}

async function caseView(entry, view, room) {
  const label = index.groups[entry.group], details = await detailsOf(entry), compared = await comparisonOf(entry, view);
  const siblings = opener({ of: label, layout: entry.layout, p: entry.norm }, {}, `All cases on ${entry.layout}, ${normTitles.get(entry.norm)}`);
  const heading = h("p", {}, statusBadge(entry), ` ${label} · `, siblings);
  if (!details) return [heading, h("p", {}, "This case's values are left out to keep the page small. The results file has them."), compared];
  const part = (title, ...content) => present(content).length > 0 && [h("h3", {}, title), content];
  const states = details.trouble && details.ranks &&
    table(["", "state"], details.ranks.map((rank) => [`rank ${rank.rank}`, `${rank.state ?? ""} ${rank.detail ?? ""}`]));
  const series = details.steps && [{ label: entry.layout, steps: details.steps, isWrong: BAD.includes(entry.status) }];
  const facts = [
    details.collectives != null && `collectives in the clip: ${details.collectives}`,
    details.features && `features: ${details.features.join(", ")}`,
  ];
  return [
    heading,
    details.diagnosis && [h("p", { id: "diagnosis" }, prose(details.diagnosis)), glossary(termsIn(details.diagnosis))],
    !details.diagnosis && details.trouble && h("p", {}, details.trouble),
    details.unlike_known && h("p", {}, prose(details.unlike_known)),
    details.diagnosis_error &&
      h("details", { id: "diagnosis-error", open: "" }, h("summary", {}, index.diagnosisFailed), h("pre", {}, details.diagnosis_error)),
    details.reason && h("p", { class: "hint" }, details.known && "Recorded as: ", prose(details.reason)),
    details.unlock && h("p", { class: "hint" }, prose(details.unlock)),
    [...(details.notes ?? []), ...(details.not_judged ?? [])].map((note) => h("p", { class: "hint" }, prose(note))),
    details.advice?.map(({ sentence = "" }) => h("p", { class: "hint" }, "Advice: ", prose(sentence))),
    details.sites?.map((site) => h("p", { class: "where" }, site)),
    details.fixes?.map((fix) => h("p", { class: "fix" }, h("b", {}, "Fix:"), " ", prose(fix))),
    details.rerun && addCopyButton(h("div", { class: "command" }, h("pre", {}, details.rerun))),
    part("By rank", meshPicture(details.mesh ?? [], new Set(details.at_fault), details.mesh_ranks), callViews(details), states, rankTexts(details)),
    part("Checks", checkTable(details)),
    part("Beside other layouts", compared),
    part("By parameter, worst first", parameterTable(details)),
    part("By step", series && stepsView(series, details.reference ?? "one device", room)),
    h("p", { class: "hint" }, present(facts).join(" · ")),
  ];
}
