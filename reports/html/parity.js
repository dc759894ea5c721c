// Cross-placement parity: one implementation and one set of logical gradients at a time, against a baseline.

function offer(select, choices, value) {
  replace(select, choices.map(([each, text]) => h("option", { value: each }, text)));
  select.value = value;
}

function layoutLink({ entry, label }) {
  if (!entry) return h("span", { class: "chip" }, label);
  const isBad = BAD.includes(entry.status);
  return caseLink(entry, isBad ? `${index.glyphs[entry.outcome]} ${label}` : label, { class: `chip ${isBad ? entry.outcome : ""}`, title: entry.outcome });
}

// Layouts that are equal in every bit share a row. Within a column, equal letters mean equal bits.
function comparisonTable(set, baseline, rows) {
  const quantities = quantitiesOf(set.columns.slice(1)), letters = quantities.map(() => new Map());
  const letterOf = (figure, at) => {
    if (!figure || figure.isReference || !set.shared || set.rows.length < 3) return null;
    const bits = figure.classes[0], sharing = set.rows.filter(([first]) => set.columns[first].figures[quantities[at][0]]?.classes[0] === bits);
    if (sharing.length < 2) return null;
    if (!letters[at].has(bits)) letters[at].set(bits, String.fromCharCode(65 + letters[at].size));
    return h("span", { class: "letter", title: "Equal letters in a column mean equal bits" }, letters[at].get(bits));
  };
  const row = (members) => {
    const column = members.includes(baseline) ? baseline : members[0];
    const cell = ([i], at) => {
      const element = figureCell(column.figures[i], baseline.figures[i]);
      element.querySelector(".grade")?.append(...present([letterOf(column.figures[i], at)]));
      return element;
    };
    return [members.map((member) => [layoutLink(member), " "]), ...quantities.map(cell)];
  };
  const element = table([`against ${baseline.label}`, ...quantities.map(([, quantity]) => quantity)], rows.map(row), { id: "comparison", class: "cards" });
  const remarks = present([
    rows.some((members) => members.length > 1) && "The layouts of one row are equal in every bit.",
    element.querySelector(".letter") && "Equal letters in a column mean equal bits.",
    set.columns[0].label === "one device" && "One device is computed in float64.",
  ]);
  return [element, h("p", { class: "hint" }, remarks.join(" ")), gradesIn(element)];
}

function ratiosOf(baseline, rows, room) {
  const marks = (column) => ["norm", "logged norm"].flatMap((name) => {
    const i = index.quantities.indexOf(name), pair = [column.figures[i], baseline.figures[i]];
    return pair.every((figure) => figure?.value != null) ? [{ name, ratio: ratioOf(...pair), differs: isApart(agreement(...pair)) }] : [];
  });
  const points = rows.map((members) => ({ label: members[0].label + (members.length > 1 ? ` +${members.length - 1}` : ""), marks: marks(members[0]) }));
  return points.some((point) => point.marks.some(({ differs }) => differs)) && ratioPlot(points, baseline.label, room);
}

// A layout can be right on these gradients, and wrong on others.
function otherFailures(set, group, matches) {
  const right = new Set(set.columns.filter(({ entry, figures }) => entry && figures && !BAD.includes(entry.status)).map(({ entry }) => entry.layout));
  const failed = [...casesOf[group].values()].filter((entry) => BAD.includes(entry.status) && right.has(entry.layout) && matches(entry));
  const byLayout = groupBy(failed, ({ layout }) => layout);
  const chip = (layout) => opener({ of: index.groups[group], layout }, { class: "chip fail" }, `${layout} `, h("b", {}, `✗ ${grouped(byLayout.get(layout).length)}`));
  const chips = index.layouts.filter((layout) => byLayout.has(layout)).map((layout) => [chip(layout), " "]);
  return failed.length > 0 && h("p", { id: "other-failures" }, "Right on these gradients, but with failures in other cases: ", chips);
}

function drawSet(set, baseline, failuresElsewhere) {
  const room = byId("parity").clientWidth, rows = set.rows.map((row) => row.map((number) => set.columns[number]));
  if (set.shared) rows.unshift([set.columns[0]]);
  const without = groupBy(set.columns.slice(1).filter(({ figures }) => !figures), ({ entry }) => entry.status);
  replace(byId("parity-view"),
    h("ul", { id: "sentences" }, baseline.sentences.map((sentence) => h("li", {}, prose(sentence)))),
    set.notes.map((note) => h("p", { class: "hint" }, note)),
    comparisonTable(set, baseline, rows),
    failuresElsewhere,
    [...without].map(([status, columns]) => h("p", { class: "without" }, `No values (${status}): `, columns.map((column) => [layoutLink(column), " "]))),
    ratiosOf(baseline, rows, room));
  const series = set.columns.filter(({ steps }) => steps.length).map(({ label, steps, entry }) => ({ label, steps, isWrong: BAD.includes(entry.status) }));
  replace(byId("steps-view"), series.length > 0 && [h("h3", {}, "Step by step"), stepsView(series, set.columns[0].label, room)]);
}

const layoutsWithValues = (set) => set.rows.flat().length + (set.columns[0].entry ? 1 : 0);
const isSelected = (set, matches) => set.columns.some(({ entry }) => entry && matches(entry));

// Of the sets with a case that the filters leave, the address decides. Otherwise it is the one that differs most.
async function chooseParity(view) {
  const matches = matcher(view), selected = cases.filter((entry) => entry.compared && matches(entry));
  const groups = [...new Set(selected.map((entry) => entry.group))].sort((a, b) => a - b), named = index.groups.indexOf(view.parity);
  const group = groups.includes(named) ? named : (selected.find((entry) => entry.status === "fail") ?? selected[0])?.group;
  if (group === undefined) return { groups, ignored: present([view.set && `set=${view.set}`]) };
  const sets = (await setsOf(group)).filter((set) => isSelected(set, matches));
  const mostTelling = (best, set) => ((set.wrong.length - best.wrong.length || layoutsWithValues(set) - layoutsWithValues(best)) > 0 ? set : best);
  const set = sets.find(({ title }) => title === view.set) ?? sets.reduce(mostTelling);
  const baseline = baselineOf(set, view.baseline);
  const ignored = present([view.set && view.set !== set.title && `set=${view.set}`, view.baseline && view.baseline !== baseline.label && `baseline=${view.baseline}`]);
  return { groups, group, sets, set, baseline, ignored };
}

// Each choice names its layouts, the wrong ones if it has any.
function offerSets(sets, chosen) {
  const labelsOf = (set) => set.rows.flat().map((number) => set.columns[number].label);
  const text = (set) => `${set.title}: ${set.wrong.length ? `✗ ${some(set.wrong, 2)}, of ${plural(layoutsWithValues(set), "layout")}` : some(labelsOf(set), 2)}`;
  const kindOf = (set) => (set.wrong.length ? "Wrong on some layout" : layoutsWithValues(set) > 1 ? "Right on all their layouts" : "Right, on one layout");
  const byKind = groupBy([...sets].sort((a, b) => (b.wrong.length > 0) - (a.wrong.length > 0) || (layoutsWithValues(b) > 1) - (layoutsWithValues(a) > 1)), kindOf);
  replace(byId("parity-set"), [...byKind].map(([label, members]) => h("optgroup", { label }, members.map((set) => h("option", { value: set.title }, text(set))))));
  byId("parity-set").value = chosen.title;
}

function drawParity({ groups, group, sets, set, baseline }, view) {
  byId("parity-choice").hidden = !set;
  byId("parity").hidden = !cases.some((entry) => entry.compared);
  byId("parity-subject").textContent = set ? `${index.groups[group]}: ${set.title}` : scopeOf(pick(view, FILTERS));
  if (!set) {
    replace(byId("parity-view"), h("p", {}, "No case that compares layouts matches the filters."));
    for (const select of all("#parity select")) replace(select);
    return replace(byId("steps-view"));
  }
  offer(byId("parity-impl"), labelled(groups.map((each) => index.groups[each])), index.groups[group]);
  offerSets(sets, set);
  offer(byId("parity-base"), labelled(set.columns.filter(({ figures }) => figures).map(({ label }) => label)), baseline.label);
  byId("parity-impl").parentElement.hidden = groups.length < 2;
  byId("parity-base").parentElement.hidden = !set.shared;
  drawSet(set, baseline, otherFailures(set, group, matcher(view)));
}
