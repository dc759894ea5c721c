// The conformance matrix: for each implementation, layouts by norms.

const MOST_OPEN = 3;

function matrixOf(group, entries) {
  const cells = new Map(), key = (layout, norm) => JSON.stringify([layout, norm]);
  const layouts = new Set(), norms = new Set();
  for (const entry of entries) {
    const name = key(entry.layout, entry.norm);
    if (!cells.has(name)) cells.set(name, []);
    cells.get(name).push(entry);
    layouts.add(entry.layout);
    norms.add(entry.norm);
  }
  const columns = index.norms.filter(([norm]) => norms.has(norm));
  const cell = (layout, [norm, title]) => {
    const counts = tally(cells.get(key(layout, norm)) ?? []);
    if (!counts.length) return "";
    const words = `${layout}, ${title}: ${counts.map(([outcome, count]) => `${count} ${outcome}`).join(", ")}`;
    return opener(
      { of: index.groups[group], layout, p: norm },
      { class: counts[0][0], "aria-label": words, title: words },
      counts.map(([outcome, count]) => h("span", { class: outcome }, `${index.glyphs[outcome]}${count}`)),
    );
  };
  const rows = index.layouts.filter((layout) => layouts.has(layout)).map((layout) => [layout, ...columns.map((c) => cell(layout, c))]);
  return table(["layout", ...columns.map(([, title]) => title)], rows, { class: "matrix" });
}

// A matrix is drawn when it is first opened, so that a report of many implementations stays quick.
function drawMatrices(byGroup) {
  const present = byGroup.map((entries, group) => [group, entries]).filter(([, entries]) => entries.length);
  const blocks = present.map(([group, entries]) => {
    const summary = h("summary", {}, h("h3", {}, index.groups[group]), " ", h("span", { class: "badges" }, badges(entries)));
    const block = h("details", { class: "group", open: present.length <= MOST_OPEN && "" }, summary);
    const draw = () => block.open && block.children.length === 1 && block.append(matrixOf(group, entries));
    block.addEventListener("toggle", draw);
    draw();
    return block;
  });
  byId("matrices").replaceChildren(...(blocks.length ? blocks : [h("p", {}, "No case matches the filters.")]));
}
