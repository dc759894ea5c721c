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

function drawSet(set, baseline, isSelected) {
  const room = byId("parity").clientWidth, rows = set.rows.map((row) => row.map((number) => set.columns[number]));
  if (set.shared) rows.unshift([set.columns[0]]);
  const without = groupBy(set.columns.slice(1).filter(({ figures }) => !figures), ({ entry }) => entry.status);
  replace(byId("parity-view"),
    !isSelected && h("p", { class: "gap" }, "No case of these gradients matches the filters. They stay here until you choose others."),
    h("ul", { id: "sentences" }, baseline.sentences.map((sentence) => h("li", {}, prose(sentence)))),
    set.notes.map((note) => h("p", { class: "hint" }, note)),
    comparisonTable(set, baseline, rows),
    [...without].map(([status, columns]) => h("p", { class: "without" }, `No values (${status}): `, columns.map((column) => [layoutLink(column), " "]))),
    ratiosOf(baseline, rows, room));
  const series = set.columns.filter(({ steps }) => steps.length).map(({ label, steps, entry }) => ({ label, steps, isWrong: BAD.includes(entry.status) }));
  replace(byId("steps-view"), series.length > 0 && [h("h3", {}, "Step by step"), stepsView(series, set.columns[0].label, room)]);
}

const layoutsWithValues = (set) => set.rows.flat().length + (set.columns[0].entry ? 1 : 0);
const isSelected = (set, matches) => set.columns.some(({ entry }) => entry && matches(entry));

// The address decides. Otherwise it is the set that differs most, among those with a case that the filters leave.
async function chooseParity(view) {
  const matches = matcher(view), compared = cases.filter((entry) => entry.compared), selected = compared.filter(matches);
  const groups = [...new Set(compared.map((entry) => entry.group))].sort((a, b) => a - b), named = index.groups.indexOf(view.parity);
  const group = groups.includes(named) ? named : (selected.find((entry) => entry.status === "fail") ?? selected[0])?.group;
  if (group === undefined) return { groups, ignored: present([view.set && `set=${view.set}`]) };
  const sets = await setsOf(group), candidates = sets.filter((set) => isSelected(set, matches));
  const mostTelling = (best, set) => ((set.wrong - best.wrong || layoutsWithValues(set) - layoutsWithValues(best)) > 0 ? set : best);
  const set = sets.find(({ title }) => title === view.set) ?? (candidates.length ? candidates : sets).reduce(mostTelling);
  const baseline = baselineOf(set, view.baseline);
  const ignored = present([view.set && view.set !== set.title && `set=${view.set}`, view.baseline && view.baseline !== baseline.label && `baseline=${view.baseline}`]);
  return { groups, group, sets: candidates.length ? sets.filter((each) => each === set || candidates.includes(each)) : sets, set, baseline, ignored };
}

function drawParity({ groups, group, sets, set, baseline }, view) {
  byId("parity-choice").hidden = !set;
  byId("parity").hidden = !groups.length;
  if (!set) {
    replace(byId("parity-view"), h("p", {}, "No case that compares layouts matches the filters."));
    return replace(byId("steps-view"));
  }
  const title = (each) => `${each.title} (${plural(layoutsWithValues(each), "layout")}${each.wrong ? `, ✗ ${each.wrong} wrong` : ""})`;
  const severalFirst = [...sets].sort((a, b) => (layoutsWithValues(b) > 1) - (layoutsWithValues(a) > 1));
  offer(byId("parity-impl"), labelled(groups.map((each) => index.groups[each])), index.groups[group]);
  offer(byId("parity-set"), severalFirst.map((each) => [each.title, title(each)]), set.title);
  offer(byId("parity-base"), labelled(set.columns.filter(({ figures }) => figures).map(({ label }) => label)), baseline.label);
  byId("parity-impl").parentElement.hidden = groups.length < 2;
  byId("parity-base").parentElement.hidden = !set.shared;
  drawSet(set, baseline, isSelected(set, matcher(view)));
}
